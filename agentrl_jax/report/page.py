"""The report: one HTML file that needs no network, and its tables and plots as files."""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.report import comparison, curves, plots
from agentrl_jax.report.loading import Arm, Run
from agentrl_jax.report.symptoms import symptoms
from agentrl_jax.runs.drawing import printable

GENERATOR = '<meta name="generator" content="agentrl report">'
_TREE_STEPS, _TREE_BYTES = 60, 8 << 20  # Over all runs, which keeps the page quick.


class Report:
    def __init__(self, arms: Sequence[Arm], options: comparison.ComparisonOptions):
        self._arms, self._metric = arms, options.metric
        self.comparison = comparison.compare(arms, options)
        # A study's warm start is tested, but its steps are of another kind.
        self._trained = [arm for arm in arms if not arm.is_start]
        self._runs = {
            f"{arm.name}, seed {run.seed}" if len(arm.runs) > 1 else arm.name: run
            for arm in self._trained
            for run in arm.runs
        }
        self.warnings = [f"{name}: {x}" for name, run in self._runs.items() for x in symptoms(run)]
        self.warnings += self.comparison.warnings
        self._titles = curves.metrics(self._trained)
        self._curves = {
            metric: [curves.curves(arm.runs, metric) for arm in self._trained]
            for metric in self._titles
        }

    def html(self) -> str:
        import jinja2

        script, environment = _resource("viewer.js"), jinja2.Environment(autoescape=True)
        charts = {axis: [svg for _, svg in self._line_plots(axis)] for axis in curves.AXES}
        page = environment.from_string(_resource("page.html")).render(
            generator=GENERATOR,
            style=_resource("style.css"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            arms=[(arm, plots.colour(i)) for i, arm in enumerate(self._trained)],
            warnings=self.warnings,
            charts={curves.AXES[axis]: own for axis, own in charts.items() if own},
            tables=self.comparison.tables,
            intervals=self._interval_plot(),
            trees=[
                {"name": name, **own}
                for name, run in self._runs.items()
                if (own := _some_trees(run, len(self._runs)))["steps"]
            ],
        )
        return page.encode(errors="replace").decode()  # A file's name may not be Unicode.

    def files(self) -> dict[str, str]:
        """By name: each table in three forms, the intervals, and each curve."""
        files: dict[str, str] = {}
        for table in self.comparison.tables:
            forms = {"csv": table.as_csv(), "tex": table.as_latex(), "md": table.as_markdown()}
            files |= {f"{table.name}.{suffix}": text for suffix, text in forms.items()}
        if intervals := self._interval_plot():
            files["differences.svg"] = intervals
        for axis in curves.AXES:
            for metric, svg in self._line_plots(axis, [arm.name for arm in self._trained]):
                name = "".join(x if x.isalnum() else "_" for x in f"{metric}_by_{axis}")
                files[f"{name}.svg"] = svg
        return files

    def _line_plots(self, axis: str, legend: Sequence[str] = ()) -> Iterator[tuple[str, str]]:
        for metric, title in self._titles.items():
            if own := {i: arm[axis] for i, arm in enumerate(self._curves[metric]) if axis in arm}:
                yield metric, plots.line_plot(title, curves.AXES[axis], own, legend)

    def _interval_plot(self) -> str:
        _, baseline, differences, _ = self.comparison
        title = printable(f"{self._metric} minus {baseline}")
        return plots.interval_plot(title, differences) if differences else ""


def _some_trees(run: Run, runs: int) -> dict[str, Any]:
    """The trees of evenly spread steps, fewer if they are large. The last step is always one."""
    files = {int(x.stem): x for x in run.folder.trees.glob("*.json") if x.stem.isdecimal()}
    recorded, steps = sorted(files), []
    if recorded:
        size = files[recorded[-1]].stat().length * runs
        count = max(min(max(_TREE_STEPS // runs, 2), _TREE_BYTES // max(size, 1)), 1)
        for at in np.unique(np.linspace(len(recorded) - 1, 0, count).round().astype(int)):
            try:
                trees = json.loads((file := files[recorded[at]]).read_bytes())
            except ValueError as error:
                raise UsageError(f"{file} is damaged: {error}.") from error
            steps.append({"step": recorded[at], "trees": trees})
    return {"recorded": len(recorded), "steps": steps}


def _resource(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")
