"""Writes the search benchmarks' splits as files to train and test on."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from etils import epath

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.data import benchmarks
from agentrl_jax.runs.storage import locate, write_whole


@dataclasses.dataclass(frozen=True)
class PrepareOptions(Options):
    output: str = option(
        "data", "The folder that gets SUITE/train.jsonl, validation.jsonl and test.jsonl."
    )
    suite: str | None = option(
        None, "The benchmarks to prepare. Unset, both suites are.", choices=[*benchmarks.SUITES]
    )
    source: str = option(benchmarks.REPOSITORY, "A data set on the hub, or a folder like it.")
    validation: int = option(1000, "How many training questions to hold out for validation.", low=1)


def write_benchmarks(options: PrepareOptions) -> dict[str, Any]:
    """Never replaces other data. Returns each suite's counts of tasks, kept and dropped."""
    output = locate(options.output)
    find = functools.partial(benchmarks.fetch, options.source)
    names = [options.suite] if options.suite else list(benchmarks.SUITES)
    texts = {}
    summary: dict[str, Any] = {"output": options.output}
    for name in names:
        splits, dropped = benchmarks.prepare(benchmarks.SUITES[name], find, options.validation)
        summary[name] = dict(dropped)
        for split, tasks in splits.items():
            summary[name][split] = dict(collections.Counter(task.source for task in tasks))
            texts[output / name / f"{split}.jsonl"] = "".join(map(benchmarks.as_line, tasks))
    try:
        _write_unless_other(texts)
    except OSError as error:
        raise UsageError(f"Cannot write `output={output}`: {error.strerror}.") from None
    return summary


def _write_unless_other(texts: Mapping[epath.Path, str]) -> None:
    for path, text in texts.items():
        if path.exists() and path.read_bytes() != text.encode():
            raise UsageError(f"{path} holds other data. Remove it, or choose another `output`.")
    for path, text in texts.items():
        write_whole(path, text)
