"""Keeps a study's exact match per task in a small file, and makes its table from that file.

    python experiments/scores.py save STUDY FILE.csv
    python experiments/scores.py table FILE.csv [--baseline=ARM]

The file has a row for each run. Its column `right` has a y or an n for each task, in order.
"""

import argparse
import collections
import csv
import math
import statistics
import sys

from agentrl_jax.base.errors import UsageError
from agentrl_jax.report import comparison, loading
from agentrl_jax.report.tables import Column, Table

COSTS = {"steps": "Steps", "sampled_tokens": "Sampled tokens", "seconds": "Seconds"}
FIELDS = ["arm", "seed", "rate", *COSTS, "right"]


def row_of(arm, run):
    predictions = sorted(run.predictions(), key=lambda prediction: prediction["task"])
    if len({prediction["task"] for prediction in predictions}) < len(predictions):
        raise UsageError(f"{run.folder.path} was tested with several samples per task.")
    marks = ["y" if prediction["scores"].get("em") else "n" for prediction in predictions]
    row = {"arm": arm.name, "seed": run.seed, "right": "".join(marks)}
    if arm.is_start:
        return row
    return row | {
        "rate": run.settings.get("learning_rate"),
        "steps": len(run.records),
        "sampled_tokens": sum(run.values("sampled_tokens")),
        "seconds": round(sum(run.values("step_s")), 1),
    }


def save(study, file):
    arms = loading.load([study])
    rows = [row_of(arm, run) for arm in arms for run in arm.runs if not run.awaits_test]
    with open(file, "w", newline="") as output:
        writer = csv.DictWriter(output, FIELDS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def table(file, baseline=None):
    """The costs are medians over the seeds. The intervals are those of `agentrl study`."""
    arms = collections.defaultdict(list)
    with open(file, newline="") as lines:
        for run in csv.DictReader(lines):
            arms[run["arm"]].append(run)
    baseline = baseline or next(iter(arms))
    if baseline not in arms:
        raise UsageError(f"{file} has no arm {baseline}, but only {', '.join(arms)}.")

    rows = []
    for name, runs in arms.items():
        means = [statistics.fmean(by_task.values()) for by_task in _scores(runs).values()]
        spread = statistics.stdev(means) if len(means) > 1 else math.nan
        gaps = ["", "", ""] if name == baseline else _gaps(runs, arms[baseline])
        costs = [statistics.median(float(run[x] or "nan") for run in runs) for x in COSTS]
        rows.append([name, statistics.fmean(means), spread, *gaps, runs[0]["rate"], *costs])
    columns = [Column("Arm"), Column("Exact match, %", ".1f"), Column("SD of seeds", ".1f")]
    columns += map(Column, [f"Minus {baseline}", "Over seeds", "Over tasks", "Rate"])
    columns += [Column(title, ",.0f") for title in COSTS.values()]
    return Table("scores", "Exact match, with paired 95% intervals", columns, rows)


def _scores(runs):
    """In percent, by seed and then by task."""
    return {
        run["seed"]: {task: 100 * (mark == "y") for task, mark in enumerate(run["right"])}
        for run in runs
    }


def _gaps(runs, baseline_runs):
    gap = comparison.difference(_scores(runs), _scores(baseline_runs))
    widths = gap.over_seeds, gap.over_questions
    return [f"{gap.mean:+.1f}", *(f"{gap.mean - x:+.1f} to {gap.mean + x:+.1f}" for x in widths)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    saving, tabling = commands.add_parser("save"), commands.add_parser("table")
    saving.add_argument("study")
    saving.add_argument("file")
    tabling.add_argument("file")
    tabling.add_argument("--baseline", help="the arm to compare with; by default the first")
    options = parser.parse_args()
    try:
        if options.command == "save":
            save(options.study, options.file)
        else:
            print(table(options.file, options.baseline).as_markdown())
    except (UsageError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
