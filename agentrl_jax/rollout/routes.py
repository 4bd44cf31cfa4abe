"""The experts that the sampler chose for each token, on their way from its calls into a tree.

A route belongs to an input. So that of a turn's last token is found by a turn that continues it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from agentrl_jax.tree.tree import Tree
from agentrl_jax.tree.turns import NO_CONTEXT

if TYPE_CHECKING:
    from agentrl_jax.rollout.turn import Turn

Fetch = Callable[[], np.ndarray]


class Span(NamedTuple):
    """Positions whose routes are the first of what `fetch` returns. That may wait for a device."""

    start: int
    end: int
    fetch: Fetch


def between(spans: tuple[Span, ...], start: int, end: int) -> tuple[Span, ...]:
    """Those that reach into these positions, cut off at the `end`."""
    reaching = (span for span in spans if span.start < end and span.end > start)
    return tuple(span._replace(end=min(span.end, end)) for span in reaching)


def with_routes(tree: Tree, turns: Mapping[int, "Turn"]) -> Tree:
    """The tree with the routes that its turns hold, if they hold any."""
    routes = None
    for number, turn in turns.items():
        inputs = _places_of_inputs(tree, number, len(turn.carried))
        spans = (turn.original or turn).routes
        for span in between(spans, turn.position, turn.length):
            rows = span.fetch()
            if routes is None:
                routes = np.zeros((len(tree.tokens), *rows.shape[1:]), rows.dtype)
            positions = np.arange(max(span.start, turn.position), span.end)
            routes[inputs[positions - turn.position]] = rows[positions - span.start]
    return dataclasses.replace(tree, routes=routes)


def _places_of_inputs(tree: Tree, node: int, carried: int) -> np.ndarray:
    """In the tree's buffer: any token that the node carries from its context, and its own."""
    own = tree.start[node] + np.arange(tree.length[node])
    earlier = tree.context[node]
    while carried and earlier != NO_CONTEXT:
        if tree.length[earlier]:
            return np.append(tree.span(earlier).stop - 1, own)
        earlier = tree.context[earlier]
    return own
