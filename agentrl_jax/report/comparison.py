"""Test scores over seeds, and paired differences between arms."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.report.loading import Arm
from agentrl_jax.report.tables import Column, Table


@dataclasses.dataclass(frozen=True)
class ComparisonOptions(Options):
    metric: str = option("em", "The score to compare: em, f1, reward or reward_NAME.")
    baseline: str | None = option(None, "The arm to compare with. Unset: the first.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric not in ("em", "f1") and self.metric.partition("_")[0] != "reward":
            raise UsageError(f"--metric={self.metric}: use em, f1, reward or reward_NAME.")


class Question(NamedTuple):
    source: str
    number: int
    text: str


Scores = dict[int, dict[Question, float]]  # By seed. Each is the mean over a question's samples.


class Difference(NamedTuple):
    """The mean of an arm minus the baseline, with the half-widths of two 95% t intervals.

    `over_seeds` is for a new seed on these questions, and `over_questions` for new questions under
    these seeds. Both use only the seeds and questions that the two arms share.
    """

    mean: float
    over_seeds: float
    over_questions: float
    seeds: int
    questions: int


class Comparison(NamedTuple):
    tables: list[Table]
    baseline: str | None
    differences: dict[str, Difference]
    warnings: list[str]


def compare(arms: Sequence[Arm], options: ComparisonOptions) -> Comparison:
    """Exact match and F1 are in percent."""
    metric, scale = options.metric, 100 if options.metric in ("em", "f1") else 1
    scores, calls, warnings = dict[str, Scores](), dict[str, Scores](), list[str]()
    for arm in arms:
        for run in arm.runs:
            rows = run.predictions()
            if own := _by_question(rows, (row["scores"].get(metric) for row in rows), scale):
                scores.setdefault(arm.name, {})[run.seed] = own
                counts = (row.get("tool_calls") for row in rows)
                calls.setdefault(arm.name, {})[run.seed] = _by_question(rows, counts, 1)
            elif rows:
                warnings.append(f"{arm.name}, seed {run.seed}: no prediction has a {metric}.")
        steps = [len(run.records) for run in arm.runs if not run.awaits_test]
        if waiting := len(arm.runs) - len(steps):
            warnings.append(f"{arm.name}: {waiting} unfinished run(s) are left out of the tables.")
        if steps and max(steps) > 2 * min(steps):
            warnings.append(f"{arm.name}: its seeds have from {min(steps)} to {max(steps)} steps.")
    baseline = options.baseline if options.baseline in scores else next(iter(scores), None)
    if options.baseline not in (None, baseline):
        warnings.append(f"--baseline={options.baseline}: no such arm has scores.")
    others = ((name, own) for name, own in scores.items() if name != baseline)
    found = {name: difference(own, scores[str(baseline)]) for name, own in others}
    differences = {name: own for name, own in found.items() if own}
    for name in (name for name in found if name not in differences):
        warnings.append(f"{name}: it shares no seed, or no question, with {baseline}.")
    label, digits = (f"{metric}, %", ".1f") if scale > 1 else (metric, ".3f")
    tables = [
        _score_table(scores, calls, label, digits),
        _difference_table(differences, f"{label}, minus {baseline}", f"+{digits}"),
        _cost_table(arms),
        _tuning_table(arms),
    ]
    return Comparison([table for table in tables if table.rows], baseline, differences, warnings)


def difference(arm: Scores, baseline: Scores) -> Difference | None:
    seeds = [seed for seed in arm if seed in baseline]
    both = [side[seed] for side in (arm, baseline) for seed in seeds]
    if not seeds or not (questions := [q for q in both[0] if all(q in own for own in both)]):
        return None
    gaps = np.array([[arm[seed][q] - baseline[seed][q] for q in questions] for seed in seeds])
    widths = half_width(gaps.mean(axis=1)), half_width(gaps.mean(axis=0))
    return Difference(float(gaps.mean()), *widths, *gaps.shape)


def half_width(values: np.ndarray) -> float:
    """Of the 95% t interval of the mean. NaN for a single value."""
    if (count := len(values)) < 2:
        return math.nan
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / math.sqrt(count))


def _by_question(
    rows: Sequence[Mapping[str, Any]], values: Iterable[float | None], scale: float
) -> dict[Question, float]:
    samples = collections.defaultdict(list)
    for row, value in zip(rows, values, strict=True):
        if value is not None:
            samples[Question(row["source"], row["task"], row["question"])].append(scale * value)
    return {question: statistics.fmean(own) for question, own in samples.items()}


def _mean(values: Iterable[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return statistics.fmean(known) if known else math.nan


def _score_table(
    scores: Mapping[str, Scores], calls: Mapping[str, Scores], label: str, digits: str
) -> Table:
    sources = sorted({q.source for arm in scores.values() for own in arm.values() for q in own})
    sources, rows = sources if len(sources) > 1 else [], []
    for name, arm in scores.items():
        means = [_mean(own.values()) for own in arm.values()]
        by_source = [
            _mean(_mean(x for q, x in own.items() if q.source == source) for own in arm.values())
            for source in sources
        ]
        by_source += [statistics.fmean(by_source)] if sources else []
        spread = statistics.stdev(means) if len(means) > 1 else math.nan
        used = _mean(_mean(own.values()) for own in calls[name].values())
        rows.append([name, len(arm), *by_source, _mean(means), spread, used])
    names = [*sources, *["Mean by benchmark"] * bool(sources), "Mean", "SD of seeds"]
    columns = [Column("Arm"), Column("Seeds", "d"), *(Column(name, digits) for name in names)]
    return Table("scores", f"Scores: {label}", [*columns, Column("Calls per task", ".2f")], rows)


def _difference_table(differences: Mapping[str, Difference], label: str, digits: str) -> Table:
    rows = [
        [name, mean, *(mean + sign * w for w in (by_seed, by_question) for sign in (-1, 1)), *sizes]
        for name, (mean, by_seed, by_question, *sizes) in differences.items()
    ]
    ends = (f"{end}, over {unit}" for unit in ("seeds", "questions") for end in ("Low", "High"))
    columns = [Column("Arm"), *(Column(name, digits) for name in ("Difference", *ends))]
    columns += [Column("Seeds", "d"), Column("Questions", "d")]
    return Table("differences", f"Paired 95% intervals: {label}", columns, rows)


def _cost_table(arms: Sequence[Arm]) -> Table:
    """Medians, since the first run also waits for the compiler."""
    totals = {"sampled_tokens": "Sampled tokens", "tool_calls": "Tool calls", "step_s": "Seconds"}
    rows = []
    for name, runs, _, is_start in arms:
        runs = [run for run in runs if run.records and not run.awaits_test]
        if runs and not is_start:
            spent = [[len(run.records), *(sum(run.values(x)) for x in totals)] for run in runs]
            rate = float(runs[0].flags.get("learning_rate", "nan"))
            rows.append([name, rate, *np.median(spent, axis=0).tolist()])
    columns = [Column("Arm"), Column("Learning rate", "g")]
    columns += [Column(name, ",.0f") for name in ("Steps", *totals.values())]
    return Table("costs", "Training: medians over seeds", columns, rows)


def _tuning_table(arms: Sequence[Arm]) -> Table:
    rates = sorted({rate for arm in arms for rate in arm.tuning}, key=float)
    tuned = (arm for arm in arms if arm.tuning)
    rows = [[arm.name, *(arm.tuning.get(rate, math.nan) for rate in rates)] for arm in tuned]
    columns = [Column("Arm"), *(Column(f"{float(rate):g}", ".3f") for rate in rates)]
    return Table("tuning", "Validation score by learning rate", columns, rows)
