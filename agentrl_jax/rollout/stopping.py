"""One stop automaton for all the ways in which a program's segments can end."""

import numpy as np

from agentrl_jax.agents.program import Program, Stops
from agentrl_jax.base.errors import Halt
from agentrl_jax.text.stops import STOPPED, stop_table


class StopAutomaton:
    """The automata of `text.stops` for each of a program's `Stops`, one below the other.

    Attributes:
      table: [states, V] the state after each token, or `STOPPED`.
    """

    def __init__(self, program: Program, vocab_size: int):
        token_texts = program.tokenizer.token_texts() if program.tokenizer else []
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
