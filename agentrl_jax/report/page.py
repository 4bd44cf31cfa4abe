"""The report: one HTML file that needs no network, and its tables and plots as files."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np
from etils import epath

from agentrl_jax.base.errors import UsageError
from agentrl_jax.report import comparison, curves, plots
from agentrl_jax.report.loading import Arm, Run, files_by_step
from agentrl_jax.report.symptoms import symptoms
from agentrl_jax.runs.drawing import printable

GENERATOR = '<meta name="generator" content="agentrl report">'
# The most trees in a page, over all runs, which keeps it quick.
_TREE_STEPS = 60
_TREE_BYTES = 8 * 2**20


class Report:
    """All that is shown of some arms.

    Attributes:
      comparison: the tables, and the differences from the baseline.
      warnings: about the runs and the comparison. They name settings in backticks.
    """

    def __init__(self, arms: Sequence[Arm], options: comparison.ComparisonOptions):
        self._metric = options.metric
        self.comparison = comparison.compare(arms, options)
        # A study's warm start is tested, but its steps are of another kind.
        self._trained = [arm for arm in arms if not arm.is_start]
        self._runs = _runs_by_name(self._trained)
        self.warnings = []
        for name, run in self._runs.items():
            self.warnings += [f"{name}: {symptom}" for symptom in symptoms(run)]
        self.warnings += self.comparison.warnings
        self._titles = curves.metrics(self._trained)
        self._curves = {
            metric: [curves.curves(arm.runs, metric) for arm in self._trained]
            for metric in self._titles
        }

    def html(self) -> str:
        import jinja2

        script = _resource("viewer.js")
        template = jinja2.Environment(autoescape=True).from_string(_resource("page.html"))
        page = template.render(
            generator=GENERATOR,
            style=_resource("style.css"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            arms=[(arm, plots.colour(index)) for index, arm in enumerate(self._trained)],
            warnings=self.warnings,
            charts=self._charts(),
            tables=self.comparison.tables,
            intervals=self._interval_plot(),
            trees=self._trees(),
        )
        return page.encode(errors="replace").decode()  # A file's name may not be Unicode.

    def files(self) -> dict[str, str]:
        """By name: each table in three forms, the intervals, and each curve."""
        files: dict[str, str] = {}
        for table in self.comparison.tables:
            files[f"{table.name}.csv"] = table.as_csv()
            files[f"{table.name}.tex"] = table.as_latex()
            files[f"{table.name}.md"] = table.as_markdown()
        if self.comparison.differences:
            files["differences.svg"] = self._interval_plot()
        legend = [arm.name for arm in self._trained]
        for axis in curves.AXES:
            for metric, svg in self._line_plots(axis, legend).items():
                name = re.sub(r"\W", "_", f"{metric}_by_{axis}")
                files[f"{name}.svg"] = svg
        return files

    def _charts(self) -> dict[str, list[str]]:
        """The page's plots, by the label of their axis."""
        charts = {}
        for axis, label in curves.AXES.items():
            by_metric = self._line_plots(axis)
            if by_metric:
                charts[label] = list(by_metric.values())
        return charts

    def _line_plots(self, axis: str, legend: Sequence[str] = ()) -> dict[str, str]:
        by_metric = {}
        for metric, title in self._titles.items():
            arms = enumerate(self._curves[metric])
            by_arm = {index: by_axis[axis] for index, by_axis in arms if axis in by_axis}
            if by_arm:
                by_metric[metric] = plots.line_plot(title, curves.AXES[axis], by_arm, legend)
        return by_metric

    def _interval_plot(self) -> str:
        if not self.comparison.differences:
            return ""
        title = printable(f"{self._metric} minus {self.comparison.baseline}")
        return plots.interval_plot(title, self.comparison.differences)

    def _trees(self) -> list[dict[str, Any]]:
        """The viewer's data: an entry for each run that recorded trees."""
        entries = []
        for name, run in self._runs.items():
            files = files_by_step(run.folder.trees.glob("*.json"))
            if files:
                shown = _spread_steps(files, len(self._runs))
                steps = [{"step": step, "trees": _read_trees(files[step])} for step in shown]
                entries.append({"name": name, "recorded": len(files), "steps": steps})
        return entries


def _runs_by_name(arms: Sequence[Arm]) -> dict[str, Run]:
    runs = {}
    for arm in arms:
        for run in arm.runs:
            name = f"{arm.name}, seed {run.seed}" if len(arm.runs) > 1 else arm.name
            runs[name] = run
    return runs


def _spread_steps(files: Mapping[int, epath.Path], run_count: int) -> list[int]:
    """Evenly spread steps, fewer if their files are large. The last step is always one."""
    steps = sorted(files)
    bytes_per_step = max(files[steps[-1]].stat().length * run_count, 1)
    by_number = max(_TREE_STEPS // run_count, 2)
    by_size = max(_TREE_BYTES // bytes_per_step, 1)
    places = np.linspace(len(steps) - 1, 0, min(by_number, by_size))
    return [steps[place] for place in np.unique(places.round().astype(int))]


def _read_trees(file: epath.Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise UsageError(f"{file} is damaged: {error}.") from error


def _resource(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")
