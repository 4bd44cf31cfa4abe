"""The reward of AT²PO's question-answering tasks: a format check, then exact match."""

import dataclasses
from collections.abc import Mapping, Sequence

from agentrl_jax.envs import matching
from agentrl_jax.envs.matching import normalize

_PAPER_TOOLS = ("search", "python")


@dataclasses.dataclass(frozen=True)
class Score:
    """What an episode earned.

    `em` and `f1` are NaN for a task without answers. `flaw` says why it is not well formed.
    """

    reward: float
    em: float = 0.0
    f1: float = 0.0
    answer: str = ""
    well_formed: bool = True
    parts: Mapping[str, float] = dataclasses.field(default_factory=dict)
    flaw: str = ""


def score_response(
    response: str,
    answer: str | None,
    gold: Sequence[str],
    *,
    check_format: bool = True,
    tools: Sequence[str] = _PAPER_TOOLS,
) -> Score:
    """−1 for a malformed response, else 1 for an exact match and 0 for any other answer.

    Args:
      response: everything after the prompt.
      answer: as read from it, if there is one.
      gold: the accepted answers.
      check_format: whether the response must also be free of a `format_flaw`.
      tools: the tags of calls.
    """
    if answer is None:
        return Score(-1.0, well_formed=False, flaw="it has no answer in the answer format")
    flaw = format_flaw(response, tools) if check_format else None
    if flaw:
        return Score(-1.0, well_formed=False, flaw=flaw)
    guess = normalize(answer)
    golds = [normalize(text) for text in gold]
    em = 1.0 if guess and guess in golds else 0.0
    f1 = max((matching.f1(guess, text) for text in golds), default=0.0)
    return Score(reward=em, em=em, f1=f1, answer=answer)


def format_flaw(response: str, tools: Sequence[str] = _PAPER_TOOLS) -> str | None:
    """None, if it has paired think tags, one boxed answer, and a result after every call."""
    if not 0 < response.count("<think>") == response.count("</think>"):
        return "it has no <think> tags, or they are unpaired"
    if not response.count("<answer>") == response.count("</answer>") == 1:
        return "it does not have exactly one pair of <answer> tags"
    answer = response.partition("<answer>")[2].rpartition("</answer>")[0]
    if "\\boxed{" not in answer or "}" not in answer:
        return "its answer is not in a box"
    if not all(_calls_are_answered(response, tag) for tag in tools):
        return "one of its calls has no result"
    return None


def _calls_are_answered(response: str, tag: str) -> bool:
    call = response.find(f"<{tag}>")
    while call >= 0:
        call_end = response.find(f"</{tag}>", call)
        result = response.find("<result>", call)
        result_end = response.find("</result>", max(result, 0))
        if not 0 <= call_end < result < result_end:
            return False
        call = response.find(f"<{tag}>", result_end)
    return True
