"""From each task's values to means and intervals: per source, by question and by benchmark."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agentrl_jax.runs.drawing import printable

_RESAMPLES = 1000
Values = Mapping[str, float]


class _Totals(NamedTuple):
    """[1 + resamples, names] sums and counts of values: of the tasks, then of each resample."""

    sums: np.ndarray
    counts: np.ndarray

    def means(self) -> np.ndarray:
        return np.where(self.counts > 0, self.sums / np.maximum(self.counts, 1), math.nan)


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples include a right one (Chen et al., 2021).

    pass@k = 1 − C(samples − right, k) / C(samples, k), and NaN if k exceeds the samples.
    """
    if k > samples:
        return math.nan
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def summarize(tasks: Sequence[tuple[str, Values]]) -> dict[str, Any]:
    """Means of each value, and 95% intervals from resampling the tasks within each source.

    Args:
      tasks: each one's source and values. A value that is missing or NaN is left out.

    Returns:
      The means over all tasks; under "by_benchmark", the means of the sources' means; and under
      "by_source", each source's own. Each of those has its "intervals".
    """
    found = [name for _, values in tasks for name in values]
    names = list(dict.fromkeys(["em", "f1", "reward", *found]))
    rows = collections.defaultdict(list)
    for source, values in tasks:
        rows[source].append([values.get(name, math.nan) for name in names])

    rng = np.random.default_rng(0)
    shape = 1 + _RESAMPLES, len(names)
    by_question = _Totals(sums=np.zeros(shape), counts=np.zeros(shape))
    by_benchmark = by_question
    by_source = {}
    for source in sorted(rows):
        totals = _resampled(np.array(rows[source]), rng)
        by_source[source] = {"n": len(rows[source]), **_described(totals, names)}
        by_question = _added(by_question, totals)
        by_benchmark = _added(by_benchmark, _as_totals(totals.means()))
    return {
        "n": len(tasks),
        **_described(by_question, names),
        "by_benchmark": _described(by_benchmark, names),
        "by_source": by_source,
    }


def table(summary: Mapping[str, Any]) -> str:
    """Exact match and F1 in percent, as Markdown."""
    lines = ["| Source | n | Exact match, % | F1, % |", "|---|---|---|---|"]
    for source, part in summary["by_source"].items():
        lines.append(_table_row(printable(source), part))
    lines.append(_table_row("Mean by question", summary))
    lines.append(_table_row("Mean by benchmark", summary["by_benchmark"]))
    return "\n".join(lines)


def _table_row(label: str, part: Mapping[str, Any]) -> str:
    def percent(name: str) -> str:
        low, high = part["intervals"].get(name, (math.nan, math.nan))
        return f"{100 * part[name]:.1f} ({100 * low:.1f} to {100 * high:.1f})"

    label = " ".join(label.split()).replace("|", "/")
    count = part.get("n", "")
    return f"| {label:24} | {count:>6} | {percent('em'):22} | {percent('f1'):22} |"


def _resampled(values: np.ndarray, rng: np.random.Generator) -> _Totals:
    """The totals of [tasks, names] values."""
    count = len(values)
    each = _as_totals(values)
    sums = [each.sums.sum(axis=0)]
    counts = [each.counts.sum(axis=0)]
    for _ in range(_RESAMPLES):
        times_drawn = np.bincount(rng.integers(count, size=count), minlength=count)
        sums.append(times_drawn @ each.sums)
        counts.append(times_drawn @ each.counts)
    return _Totals(sums=np.array(sums), counts=np.array(counts))


def _as_totals(values: np.ndarray) -> _Totals:
    """Each value as a sum of one, or of none if it is NaN."""
    return _Totals(sums=np.nan_to_num(values), counts=np.where(np.isnan(values), 0.0, 1.0))


def _added(first: _Totals, second: _Totals) -> _Totals:
    return _Totals(sums=first.sums + second.sums, counts=first.counts + second.counts)


def _described(totals: _Totals, names: Sequence[str]) -> dict[str, Any]:
    means = {}
    intervals = {}
    for name, column in zip(names, totals.means().T, strict=True):
        means[name] = float(column[0])
        resampled = column[1:]
        known = resampled[~np.isnan(resampled)]
        if len(known):
            intervals[name] = np.quantile(known, [0.025, 0.975]).tolist()
    return {**means, "intervals": intervals}
