"""One stop automaton for all the ways in which a program's segments can end."""

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from agentrl_jax.agents.program import Program, Stops
from agentrl_jax.base.errors import Halt
from agentrl_jax.text.stops import STOPPED, stop_table

if TYPE_CHECKING:  # A peer of the benchmarks uses the automaton without JAX.
    from agentrl_jax.rollout.turn import Drawn, Turn


class StopAutomaton:
    """The automata of `text.stops` for each of a program's `Stops`, one below the other.

    Attributes:
      table: [states, V] the state after each token, or `STOPPED`.
    """

    def __init__(self, program: Program, vocab_size: int):
        token_texts = program.tokenizer.token_texts() if program.tokenizer else []
        self._tokenizer = program.tokenizer
        self._first_states: dict[Stops, int] = {}
        tables = []
        first_state = 0
        for stops in program.stops:
            table = stop_table(token_texts, stops.strings, stops.tokens, vocab_size)
            tables.append(np.where(table == STOPPED, STOPPED, first_state + table))
            self._first_states[stops] = first_state
            first_state += len(table)
        self.table = np.concatenate(tables)

    def first_state(self, stops: Stops) -> int:
        """The state in which a segment begins, if it is to end at `stops`."""
        if stops not in self._first_states:
            raise Halt(f"The program asked for {stops}, which is not among its stops.")
        return self._first_states[stops]

    def trimmed(self, turn: "Turn", drawn: "Drawn") -> "Drawn":
        """What was drawn, up to the token that completes one of the turn's own `stop_strings`."""
        if not turn.stop_strings:
            return drawn
        earlier = turn.node.tokens[turn.segment_start :]

        def has_stopped(count: int) -> bool:
            return self._holds_any(turn.stop_strings, [*earlier, *drawn.tokens[:count]])

        if not has_stopped(len(drawn.tokens)):
            return drawn
        count = bisect.bisect_left(range(len(drawn.tokens)), True, key=has_stopped)
        return drawn._replace(
            tokens=drawn.tokens[:count],
            logprobs=drawn.logprobs[:count],
            stop_state=STOPPED,
            top_entropies=drawn.top_entropies[:count],
        )

    def as_drawn(self, turn: "Turn", tokens: Sequence[int]) -> "Drawn":
        """What a decode call would have returned for the turn, had it met these tokens."""
        from agentrl_jax.rollout.turn import Drawn

        state, count = turn.stop_state, 0
        while count < len(tokens) and state != STOPPED:
            state = int(self.table[state, tokens[count]])
            count += 1
        return self.trimmed(turn, Drawn(list(tokens[:count]), [], state, []))

    def _holds_any(self, strings: Sequence[str], tokens: Sequence[int]) -> bool:
        assert self._tokenizer
        text = self._tokenizer.decode(tokens, special=True)
        return any(string in text for string in strings)
