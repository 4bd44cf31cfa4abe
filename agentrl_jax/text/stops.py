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

    Args:
      token_texts: each token's text, by id.
      stop_strings: in ASCII.
      eos_ids: tokens that stop it in any state.
      vocab_size: the table's width, which may be more or less than the number of texts.
    """
    if not all(stop and stop.isascii() for stop in stop_strings):
        raise ValueError(f"Stop strings must be ASCII and not empty: {stop_strings}")
    by_character = _character_table(stop_strings)
    state_count = len(by_character) - 1

    texts = token_texts[:vocab_size]
    lengths = np.array([len(text) for text in texts], int)
    starts = np.cumsum(lengths) - lengths
    code_points = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
    characters = np.minimum(code_points, _OTHER)

    # From every state, all tokens are read at once, a character at a time.
    table = np.tile(np.arange(state_count, dtype=np.int32)[:, None], vocab_size)
    for offset in range(lengths.max(initial=0)):
        unfinished = np.flatnonzero(lengths > offset)
        next_characters = characters[starts[unfinished] + offset]
        table[:, unfinished] = by_character[table[:, unfinished], next_characters]
    table[:, [token for token in eos_ids if token < vocab_size]] = STOPPED
    return table


def _character_table(stop_strings: Sequence[str]) -> np.ndarray:
    """The same automaton over characters. `STOPPED` indexes a last row, which keeps it."""
    prefixes = {stop[:length] for stop in stop_strings for length in range(len(stop))}
    states = sorted(prefixes | {""}, key=len)

    def state_after(text: str) -> int:
        if text.endswith(tuple(stop_strings)):
            return STOPPED
        return max(index for index, state in enumerate(states) if text.endswith(state))

    rows = [[state_after(state + chr(code)) for code in range(_OTHER + 1)] for state in states]
    rows.append([STOPPED] * (_OTHER + 1))
    return np.array(rows)
