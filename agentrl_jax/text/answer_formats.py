"""How a policy marks its final answer."""

from collections.abc import Callable
from typing import NamedTuple


class AnswerFormat(NamedTuple):
    """`guide` is for the system prompt. `read` finds what `frame` marks, in the last turn."""

    guide: str
    frame: str
    read: Callable[[str], str | None]

    def write(self, answer: str) -> str:
        return self.frame.replace("ANSWER", answer)


def paper_answer(text: str) -> str | None:
    """The last boxed text within the first pair of answer tags."""
    inside = _in_tags(text)
    return None if inside is None else _in_box(inside)


def _in_tags(text: str) -> str | None:
    answer, closing, _ = text.partition("<answer>")[2].partition("</answer>")
    return answer.strip() if closing else None


def _in_box(text: str) -> str | None:
    if "\\boxed" not in text:
        return None
    if "\\boxed " in text:
        return text.rpartition("\\boxed ")[2].partition("$")[0]
    box = text.rpartition("\\boxed")[2]
    if not box.startswith("{"):
        return None
    depth = 0
    for index, character in enumerate(box):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if depth == 0:
            return box[1:index]
    return None


def _spoken(text: str) -> str:
    """What follows the reasoning."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


_THINK = "Reason inside <think> and </think>. "
ANSWER_FORMATS = {
    "paper": AnswerFormat(
        guide=f"{_THINK}End with one short answer in a box, like this: "
        "<think>That settles it.</think><answer>\\boxed{short answer}</answer>",
        frame="<answer>\\boxed{ANSWER}</answer>",
        read=paper_answer,
    ),
    "answer_tag": AnswerFormat(
        guide=f"{_THINK}End with one short answer, like this: <answer>short answer</answer>",
        frame="<answer>ANSWER</answer>",
        read=lambda text: _in_tags(_spoken(text)),
    ),
    "boxed": AnswerFormat(
        guide="End with one short answer in a box, like this: \\boxed{short answer}",
        frame="\\boxed{ANSWER}",
        read=lambda text: _in_box(_spoken(text)),
    ),
    "plain": AnswerFormat(
        guide="Your last message is your answer.",
        frame="ANSWER",
        read=lambda text: _spoken(text) or None,
    ),
}
