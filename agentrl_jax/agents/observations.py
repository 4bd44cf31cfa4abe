"""Cutting tools' results to a number of tokens."""

from collections.abc import Callable, Sequence

CUT_MARK = " [cut]"
LONGEST_TOKEN = 64  # In characters. Bounds the text that is tokenised only to be cut.


def fit(
    frame: Callable[[Sequence[str]], list[int]], texts: Sequence[str], limit: int
) -> tuple[list[int], list[str]]:
    """The framed texts in at most `limit` tokens (none if impossible), and the texts as cut."""

    def cut(size: int) -> list[str]:
        return [text if len(text) <= size else text[:size] + CUT_MARK for text in texts]

    too_many = min(max(map(len, texts)), max(limit, 0) * LONGEST_TOKEN)
    if len(tokens := frame(cut(too_many))) <= limit:
        return tokens, cut(too_many)
    fits, best = -1, []
    while too_many - fits > 1:
        size = (fits + too_many) // 2
        if len(tokens := frame(cut(size))) <= limit:
            fits, best = size, tokens
        else:
            too_many = size
    return best, cut(max(fits, 0))
