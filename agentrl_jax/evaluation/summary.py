"""From each task's values to means and intervals: per source, by question and by benchmark."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agentrl_jax.runs.drawing import printable

_RESAMPLES = 1000
Values = Mapping[str, float]


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples include a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k) if k <= samples else math.nan


def summarize(tasks: Sequence[tuple[str, Values]]) -> dict[str, Any]:
    """Means of each value, and 95% intervals from resampling the tasks within each source.

    Args:
      tasks: each one's source and values. A value that is missing or NaN is left out.

    Returns:
      The means over all tasks; under "by_benchmark", the means of the sources' means; and under
      "by_source", each source's own. Each of those has its "intervals".
    """
    names = [*dict.fromkeys(["em", "f1", "reward", *(name for _, row in tasks for name in row)])]
    by_source, rng = collections.defaultdict[str, list](list), np.random.default_rng(0)
    for source, row in tasks:
        by_source[source].append([row.get(name, math.nan) for name in names])
    sources = sorted(by_source)
    # [sources, 2, 1 + resamples, names]: sums and counts, of the tasks and of each resample.
    totals = np.array([_resampled(np.array(by_source[source]), rng) for source in sources])
    totals = totals.reshape(-1, 2, 1 + _RESAMPLES, len(names))

    def described(sums: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        means, intervals = _ratio(sums, counts).T, {}
        for name, (_, *draws) in zip(names, means.tolist(), strict=True):
            if known := [draw for draw in draws if not math.isnan(draw)]:
                intervals[name] = np.quantile(known, [0.025, 0.975]).tolist()
        return {**dict(zip(names, means[:, 0].tolist(), strict=True)), "intervals": intervals}

    means = _ratio(totals[:, 0], totals[:, 1])
    return {
        "n": len(tasks),
        **described(*totals.sum(axis=0)),
        "by_benchmark": described(np.nansum(means, axis=0), (~np.isnan(means)).sum(axis=0)),
        "by_source": {
            source: {"n": len(by_source[source]), **described(*own)}
            for source, own in zip(sources, totals, strict=True)
        },
    }


def table(summary: Mapping[str, Any]) -> str:
    """Exact match and F1 in percent, as Markdown."""

    def row(label: str, part: Mapping[str, Any]) -> str:
        cells = [" ".join(label.split()).replace("|", "/"), part.get("n", "")]
        for name in ("em", "f1"):
            low, high = part["intervals"].get(name, (math.nan, math.nan))
            cells.append(f"{100 * part[name]:.1f} ({100 * low:.1f} to {100 * high:.1f})")
        return "| {:24} | {:>6} | {:22} | {:22} |".format(*cells)

    rows = [row(printable(source), part) for source, part in summary["by_source"].items()]
    rows += [row("Mean by question", summary), row("Mean by benchmark", summary["by_benchmark"])]
    return "\n".join(["| Source | n | Exact match, % | F1, % |", "|---|---|---|---|", *rows])


def _resampled(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    count, parts = len(values), np.stack([np.nan_to_num(values), ~np.isnan(values)])
    draws = (
        np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES)
    )
    return np.stack([parts.sum(axis=1), *(times @ parts for times in draws)], axis=1)


def _ratio(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.where(counts > 0, sums / np.maximum(counts, 1), math.nan)
