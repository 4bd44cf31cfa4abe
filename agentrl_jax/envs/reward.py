"""The reward of AT²PO's question-answering tasks: a format check, then exact match."""

import collections
import dataclasses
import re
import string
from collections.abc import Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_VERDICTS = {"yes", "no", "noanswer"}


@dataclasses.dataclass(frozen=True)
class Score:
    """What an episode earned. Without `well_formed`, the reward is −1 and there is no answer."""

    reward: float
    em: float = 0.0
    f1: float = 0.0
    answer: str = ""
    well_formed: bool = True


def score_response(
    response: str, gold: Sequence[str], *, check_format: bool = True, multi_tool_bonus: bool = False
) -> Score:
    """−1 for a malformed response, else exact match (but 0 if the answer has no word in a gold).

    Args:
      response: everything after the prompt.
      gold: the accepted answers.
      check_format: False, as in evaluation, asks only that an answer can be extracted.
      multi_tool_bonus: pay F1 + 0.1 for a partly right answer that used both search and Python.
        The authors' code always does, which lets a partial match beat an exact one.
    """
    answer = extract_answer(response)
    if answer is None or (check_format and not has_format(response)):
        return Score(-1.0, well_formed=False)
    guess, golds = normalize(answer), [normalize(text) for text in gold]
    em, f1 = float(guess in golds), max((_f1(guess, text) for text in golds), default=0.0)
    if multi_tool_bonus and f1 > 0 and "</search>" in response and "</python>" in response:
        return Score(f1 + 0.1, em, f1, answer)
    return Score(em if f1 > 0 else 0.0, em, f1, answer)


def has_format(response: str) -> bool:
    """Whether it has paired think tags, one boxed answer, and a result after every call."""
    answer = response.partition("<answer>")[2].rpartition("</answer>")[0]
    return (
        0 < response.count("<think>") == response.count("</think>")
        and response.count("<answer>") == response.count("</answer>") == 1
        and "\\boxed{" in answer
        and "}" in answer
        and all(_calls_are_answered(response, tag) for tag in ("search", "python"))
    )


def extract_answer(response: str) -> str | None:
    """The last boxed text within the first pair of answer tags."""
    answer, closing, _ = response.partition("<answer>")[2].partition("</answer>")
    answer = answer.strip()
    if not closing or "\\boxed" not in answer:
        return None
    if "\\boxed " in answer:
        return answer.rpartition("\\boxed ")[2].partition("$")[0]
    box, depth = answer.rpartition("\\boxed")[2], 0
    for i, character in enumerate(box if box.startswith("{") else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return box[1:i]
    return None


def normalize(text: str) -> str:
    """Lower case, without ASCII punctuation, articles or extra white space."""
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split())


def _calls_are_answered(response: str, tag: str) -> bool:
    at = 0
    while (call := response.find(f"<{tag}>", at)) >= 0:
        closing, result = response.find(f"</{tag}>", call), response.find("<result>", call)
        at = response.find("</result>", max(result, 0))
        if not 0 <= closing < result < at:
            return False
    return True


def _f1(guess: str, gold: str) -> float:
    if guess != gold and {guess, gold} & _VERDICTS:
        return 0.0
    guessed, wanted = collections.Counter(guess.split()), collections.Counter(gold.split())
    shared = (guessed & wanted).total()
    return 2 * shared / (guessed.total() + wanted.total()) if shared else 0.0
