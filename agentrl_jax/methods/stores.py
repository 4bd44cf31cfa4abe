"""Scored texts that a stage keeps from step to step: experience, skills or instructions."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from agentrl_jax.base.arguments import expect, expect_function, whole_number
from agentrl_jax.estimators.groups import word_cosine

_ENTRIES = "text_store"  # The key by which an export finds a store in a stage's state.
Entry = dict[str, Any]
State = Mapping[str, list[Entry]]


@dataclasses.dataclass(frozen=True)
class TextStore:
    """A bounded set of scored texts. Its methods are pure, and its state is JSON.

    Keep that state in a stage's state, or in a dictionary there. Checkpoints then hold it, a step
    reads one snapshot of it, and `export` writes its entries into `stores.json`. An entry is a
    dictionary with a "text", a "score", a "key" to be found by, and any data of your own.

    Attributes:
      capacity: the most entries. When it is full, only a higher score evicts the lowest.
      similarity: of two texts, from 0 to 1. The default is the cosine of their counts of words.
      same_above: a text and key that are more alike than this to an entry's only raise its score.
    """

    capacity: int
    similarity: Callable[[str, str], float] = word_cosine
    same_above: float = 0.85

    def __post_init__(self) -> None:
        whole_number(self.capacity, "capacity", low=1)
        expect_function("similarity", self.similarity, ("first", "second"))

    def init(self) -> State:
        """The state of an empty store."""
        return {_ENTRIES: []}

    def entries(self, state: State) -> list[Entry]:
        """Copies of all entries, with the best score first. Of equal ones, the older is first."""
        return _best_first([dict(entry) for entry in state[_ENTRIES]])

    def with_entries(self, entries: list[Entry]) -> State:
        """The state that holds these entries, such as edited ones, or the best that fit."""
        return {_ENTRIES: _best_first(entries)[: self.capacity]}

    def add(
        self, state: State, text: str, score: float, *, key: str | None = None, **data: Any
    ) -> State:
        """The state with one more entry. Unless it has a `key`, it is found by its text."""
        expect("text", text, str, "text")
        new = {"text": text, "score": float(score), "key": text if key is None else key, **data}
        entries = self.entries(state)
        for entry in entries:
            if all(self._alike(entry[x], new[x]) > self.same_above for x in ("text", "key")):
                entry["score"] = max(entry["score"], new["score"])
                return self.with_entries(entries)
        return self.with_entries([*entries, new])

    def nearest(self, state: State, query: str, count: int, at_least: float = 0.0) -> list[Entry]:
        """Up to `count` entries whose keys are `at_least` so like `query`, the most alike first."""
        rated = [(self._alike(query, entry["key"]), entry) for entry in self.entries(state)]
        rated.sort(key=lambda pair: -pair[0])
        return [entry for likeness, entry in rated[:count] if likeness >= at_least]

    def _alike(self, first: str, second: str) -> float:
        return 1.0 if first == second else self.similarity(first, second)


def text_stores(state: Any, name: str) -> Iterator[tuple[str, list[Entry]]]:
    """The stores in a stage's state. Their names are the stage's and then their keys, with dots."""
    if isinstance(state, Mapping):
        for key, value in state.items():
            if key == _ENTRIES:
                yield name, value
            else:
                yield from text_stores(value, f"{name}.{key}")


def _best_first(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: -entry["score"])
