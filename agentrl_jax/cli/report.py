"""`agentrl report`."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, names_of, option, require
from agentrl_jax.cli.flags import Flags
from agentrl_jax.data.records import split_names
from agentrl_jax.report.comparison import ComparisonOptions
from agentrl_jax.report.loading import load
from agentrl_jax.report.page import GENERATOR, Report
from agentrl_jax.runs.drawing import printable
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.storage import locate, write_whole
from agentrl_jax.runs.study import StudyFolder

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ReportOptions(Options):
    run_dir: str | None = option(None, "Comma-separated runs or studies; also as arguments.")
    output: str | None = option(None, "The HTML file. Unset: report.html, in a single --run_dir.")
    tables: str | None = option(None, "A folder for the tables and plots, as files of their own.")


FLAGS = Flags("report", ReportOptions, ComparisonOptions, positional="run_dir")


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values = FLAGS.defaults | (given := FLAGS.given(arguments))
    options, paths = build(ReportOptions, values), split_names(require(values, "run_dir"))
    if len(paths) > 1:
        require(values, "output")
    elif design := StudyFolder(paths[0]).read():
        values |= {name: design.settings[name] for name in names_of(ComparisonOptions)} | given
    output = locate(options.output) if options.output else RunFolder(paths[0]).report
    try:
        if output.exists() and GENERATOR.encode() not in output.read_bytes()[:200]:
            raise UsageError(f"--output={output} holds something else. Choose another file.")
        report = Report(load(paths), build(ComparisonOptions, values))
        write_whole(output, report.html())
        for name, text in report.files().items() if options.tables else ():
            write_whole(locate(str(options.tables)) / name, text)
    except OSError as error:
        raise UsageError(f"Cannot use {error.filename or output}: {error.strerror}.") from error
    for warning in report.warnings:
        _log.warning("%s", printable(warning))
    for table in report.comparison.tables:
        _log.info("\n%s\n\n%s", printable(table.title), table.as_markdown())
    differences = {name: own._asdict() for name, own in report.comparison.differences.items()}
    return {
        "output": str(output),
        "warnings": report.warnings,
        "baseline": report.comparison.baseline,
        "differences": differences,
    }
