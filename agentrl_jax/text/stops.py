"""Stop strings as a table, so that a compiled sampler can stop without seeing any text."""

from collections.abc import Sequence

import numpy as np

STOPPED = -1
_OTHER = 128  # Stands for every character outside ASCII.


def stop_table(
    token_texts: Sequence[str], stop_strings: Sequence[str], eos_ids: Sequence[int], vocab_size: int
) -> np.ndarray:
    """An automaton over tokens: `table[state, token]` is the next state, or `STOPPED`.

    A state is the longest end of the sampled text that begins a stop string. Sampling starts in
    state 0. The token that completes a stop string stops it, whatever else that token holds.
    """
    if not all(stop and stop.isascii() for stop in stop_strings):
        raise ValueError(f"Stop strings must be ASCII and not empty: {stop_strings}")
    states = sorted({"", *(stop[:n] for stop in stop_strings for n in range(len(stop)))}, key=len)

    def advance(text: str) -> int:
        if text.endswith(tuple(stop_strings)):
            return STOPPED
        return max(i for i, state in enumerate(states) if text.endswith(state))

    # `STOPPED` indexes the last row, which keeps it.
    by_character = np.array(
        [[advance(state + chr(code)) for code in range(_OTHER + 1)] for state in states]
        + [[STOPPED] * (_OTHER + 1)]
    )
    texts = token_texts[:vocab_size]
    lengths = np.array([len(text) for text in texts], int)
    codes = np.minimum(np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32), _OTHER)
    starts = np.cumsum(lengths) - lengths
    table = np.tile(np.arange(len(states), dtype=np.int32)[:, None], vocab_size)
    for n in range(lengths.max(initial=0)):
        longer = np.flatnonzero(lengths > n)
        table[:, longer] = by_character[table[:, longer], codes[starts[longer] + n]]
    table[:, [i for i in eos_ids if i < vocab_size]] = STOPPED
    return table
