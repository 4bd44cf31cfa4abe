"""Cutting tools' results to a number of tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

CUT_MARK = " [cut]"
LONGEST_TOKEN = 64  # In characters. Bounds the text that is tokenised only to be cut.


class Observation(NamedTuple):
    """A turn's results as the model sees them, and their texts after any cut."""

    tokens: list[int]
    texts: list[str]


def fit(
    frame: Callable[[Sequence[str]], list[int]], texts: Sequence[str], limit: int
) -> Observation:
    """Cuts the texts so that `frame(texts)` has at most `limit` tokens.

    It bisects on the characters that each text may keep. If not even the frame fits, the result
    has no tokens.
    """

    def cut_to(size: int) -> Observation:
        kept = [text if len(text) <= size else text[:size] + CUT_MARK for text in texts]
        return Observation(frame(kept), kept)

    longest_text = max(len(text) for text in texts)
    too_long = min(longest_text, max(limit, 0) * LONGEST_TOKEN)
    whole = cut_to(too_long)
    if len(whole.tokens) <= limit:
        return whole

    short_enough = -1
    best = Observation([], cut_to(0).texts)
    while too_long - short_enough > 1:
        size = (short_enough + too_long) // 2
        candidate = cut_to(size)
        if len(candidate.tokens) <= limit:
            short_enough = size
            best = candidate
        else:
            too_long = size
    return best
