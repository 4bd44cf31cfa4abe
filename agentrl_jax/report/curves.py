"""Learning curves: a metric against what training has spent, over an arm's seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agentrl_jax.report.loading import Arm, Run

AXES = {
    "step": "Steps",
    "sampled_tokens": "Sampled tokens",
    "tool_calls": "Tool calls",
    "step_s": "Seconds",
}
_METRICS = {
    "reward": "Reward",
    "em": "Exact match in training",
    "eval_em": "Exact match in evaluation",
    "eval_reward": "Reward in evaluation",
    "entropy": "Entropy",
    "calls_per_path": "Tool calls per path",
    "response_tokens": "Response tokens",
    "equal_reward_trees": "Trees with equal rewards",
    "format_failures": "Format failures",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "clip_fraction": "Clipped tokens",
    "logprob_gap": "Sampler-to-trainer gap",
}
_MOST_POINTS = 150


class Curve(NamedTuple):
    """[N] places, and at each the mean, the lowest and the highest of the seeds."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def metrics(arms: Sequence[Arm]) -> dict[str, str]:
    """The names and titles of what the runs recorded, with the parts of their rewards."""
    runs = [run for arm in arms for run in arm.runs]
    names = {name for run in runs for record in run.records[-1:] for name in record}
    parts = {name: f"Reward: {name[7:]}" for name in sorted(names) if name.startswith("reward_")}
    return {
        name: title
        for name, title in (_METRICS | parts).items()
        if any(run.values(name) for run in runs)
    }


def curves(runs: Sequence[Run], metric: str) -> dict[str, Curve]:
    """One per axis, over the steps at which most seeds have a value.

    Seeds are aligned by step, and a step lies at the mean of what they had spent by then. Where
    there are too many steps to draw, each seed is first averaged over neighbouring steps.
    """
    values = _table(runs, metric)
    steps = np.flatnonzero(2 * np.isfinite(values).sum(axis=0) > len(runs))
    if not len(steps):
        return {}
    bins = np.unique(np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int))
    known = np.isfinite(values[:, steps])

    def binned(table: np.ndarray) -> np.ma.MaskedArray:
        sums = np.add.reduceat(np.where(known, table[:, steps], 0), bins, axis=1)
        return np.ma.masked_array(sums) / np.add.reduceat(known, bins, axis=1, dtype=int)

    y, found = binned(values), {}
    for axis in AXES:
        spent = _table(runs, axis)
        x = binned(spent if axis == "step" else np.nancumsum(spent, axis=1)).mean(axis=0)
        if x.any():
            found[axis] = Curve(*map(np.asarray, (x, y.mean(axis=0), y.min(axis=0), y.max(axis=0))))
    return found


def _table(runs: Sequence[Run], name: str) -> np.ndarray:
    """[seeds, steps], with NaN where there is no value."""
    table = np.full((len(runs), max(len(run.records) for run in runs)), np.nan)
    for row, run in zip(table, runs, strict=True):
        row[: len(run.records)] = np.array([record.get(name) for record in run.records], float)
    return table
