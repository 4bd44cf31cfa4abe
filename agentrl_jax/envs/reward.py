"""The reward of AT²PO's question-answering tasks: a format check, then exact match."""

import collections
import dataclasses
import decimal
import re
import string
import unicodedata
from collections.abc import Mapping, Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NUMBER = re.compile(
    r"[$€£]? ?([-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,3})?) ?%?\.?"
)
_MEANINGFUL = re.compile(r"(?<=\d)[^\w\s]+(?=\d)|[-./](?=\d)|^-|(?<=\d)/|#")
_PAPER_TOOLS = ("search", "python")
_VERDICTS = {"yes", "no", "noanswer"}


@dataclasses.dataclass(frozen=True)
class Score:
    """What an episode earned. `em` and `f1` are NaN for a task without answers."""

    reward: float
    em: float = 0.0
    f1: float = 0.0
    answer: str = ""
    well_formed: bool = True
    parts: Mapping[str, float] = dataclasses.field(default_factory=dict)


def score_response(
    response: str,
    answer: str | None,
    gold: Sequence[str],
    *,
    check_format: bool = True,
    tools: Sequence[str] = _PAPER_TOOLS,
) -> Score:
    """−1 for a malformed response, else exact match (but 0 if the answer has no word in a gold).

    Args:
      response: everything after the prompt.
      answer: as read from it, if there is one.
      gold: the accepted answers.
      check_format: whether the response must also pass `has_format`.
      tools: the tags of calls.
    """
    if answer is None or (check_format and not has_format(response, tools)):
        return Score(-1.0, well_formed=False)
    guess = normalize(answer)
    golds = [normalize(text) for text in gold]
    em = 1.0 if guess in golds else 0.0
    f1 = max((_f1(guess, text) for text in golds), default=0.0)
    return Score(reward=em if f1 > 0 else 0.0, em=em, f1=f1, answer=answer)


def has_format(response: str, tools: Sequence[str] = _PAPER_TOOLS) -> bool:
    """Whether it has paired think tags, one boxed answer, and a result after every call."""
    answer = response.partition("<answer>")[2].rpartition("</answer>")[0]
    return (
        0 < response.count("<think>") == response.count("</think>")
        and response.count("<answer>") == response.count("</answer>") == 1
        and "\\boxed{" in answer
        and "}" in answer
        and all(_calls_are_answered(response, tag) for tag in tools)
    )


def normalize(text: str) -> str:
    """Lower case, without ASCII punctuation, articles or extra white space."""
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split())


def same_answer(answer: str, gold: str) -> bool:
    """Exact match for any task. Unlike `normalize`, it tells −5 from 5, and 3.5 from 35."""
    answer = unicodedata.normalize("NFKC", answer).casefold()
    gold = unicodedata.normalize("NFKC", gold).casefold()
    if _number(answer) is not None and _number(gold) is not None:
        return _number(answer) == _number(gold)
    answer_words = _words(answer)
    gold_words = _words(gold)
    if answer_words and gold_words:
        return answer_words == gold_words
    return answer.strip() == gold.strip()


def _words(text: str) -> list[str]:
    """Without articles, unless there is nothing else."""
    bare = _without_punctuation(text)
    return _ARTICLES.sub(" ", bare).split() or bare.split()


def _without_punctuation(text: str) -> str:
    """What may be part of a number or formula stays."""
    text = text.strip().replace("−", "-")
    meaningful: set[int] = set()
    for match in _MEANINGFUL.finditer(text):
        meaningful.update(range(match.start(), match.end()))
    kept = []
    for position, character in enumerate(text):
        is_punctuation = unicodedata.category(character).startswith("P")
        if position in meaningful or not is_punctuation:
            kept.append(character)
    return "".join(kept)


def _number(text: str) -> decimal.Decimal | None:
    found = _NUMBER.fullmatch(text.strip().replace("−", "-"))
    return decimal.Decimal(found[1].replace(",", "")) if found else None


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


def _f1(guess: str, gold: str) -> float:
    if guess != gold and (guess in _VERDICTS or gold in _VERDICTS):
        return 0.0
    guessed = collections.Counter(guess.split())
    wanted = collections.Counter(gold.split())
    shared = (guessed & wanted).total()
    return 2 * shared / (guessed.total() + wanted.total()) if shared else 0.0
