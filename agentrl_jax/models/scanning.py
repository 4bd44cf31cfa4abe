"""Scanning over layers of several kinds, so that each kind is compiled only a few times."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax


def scan_layers(
    step: Callable[[str, Any, Any], Any],
    kinds: Sequence[str],
    inputs: Mapping[str, Any],
    carry: Any,
) -> Any:
    """Folds `step(kind, carry, input)` over the layers. A pattern that repeats becomes one scan.

    Args:
      step: returns the next carry.
      kinds: of each layer, in order.
      inputs: by kind, pytrees that are stacked over the layers of that kind.
      carry: before the first layer.
    """
    done = dict.fromkeys(kinds, 0)
    for pattern, times in repeats(kinds):
        parts = {}
        for kind in dict.fromkeys(pattern):
            count = times * pattern.count(kind)
            rows = slice(done[kind], done[kind] + count)
            shape = (times,) if len(pattern) == 1 else (times, count // times)
            parts[kind] = jax.tree.map(functools.partial(_regrouped, rows, shape), inputs[kind])
            done[kind] += count
        carry, _ = jax.lax.scan(functools.partial(_once, step, pattern), carry, parts)
    return carry


def repeats(kinds: Sequence[str]) -> Iterator[tuple[Sequence[str], int]]:
    """Cuts `kinds` into patterns, each with how often it occurs in a row. The longest run wins."""
    while kinds:
        pattern, times = kinds[:1], 1
        for size in range(1, len(kinds) // 2 + 1):
            count = 1
            while kinds[count * size : (count + 1) * size] == kinds[:size]:
                count += 1
            if count > 1 and count * size > times * len(pattern):
                pattern, times = kinds[:size], count
        yield pattern, times
        kinds = kinds[times * len(pattern) :]


def _once(step: Callable, pattern: Sequence[str], carry: Any, inputs: Mapping[str, Any]) -> Any:
    if len(pattern) == 1:
        return step(pattern[0], carry, inputs[pattern[0]]), None
    return scan_layers(step, pattern, inputs, carry), None


def _regrouped(rows: slice, shape: tuple[int, ...], stack: jax.Array) -> jax.Array:
    return stack[rows].reshape(*shape, *stack.shape[1:])
