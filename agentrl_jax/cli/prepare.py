"""`agentrl prepare`."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, option
from agentrl_jax.cli.flags import Flags
from agentrl_jax.data import benchmarks
from agentrl_jax.runs.storage import locate, write_whole


@dataclasses.dataclass(frozen=True)
class PrepareOptions(Options):
    output: str = option("data", "Gets SUITE/train.jsonl, validation.jsonl and test.jsonl.")
    suite: str | None = option(None, "Unset: both.", choices=[*benchmarks.SUITES])
    source: str = option(benchmarks.REPOSITORY, "A data set on the hub, or a folder like it.")
    validation: int = option(1000, "Training questions to hold out for validation.", low=1)


FLAGS = Flags("prepare", PrepareOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    options = build(PrepareOptions, FLAGS.parse(arguments))
    find, output = functools.partial(benchmarks.fetch, options.source), locate(options.output)
    texts, result = {}, dict[str, Any](output=options.output)
    for name in [options.suite] if options.suite else benchmarks.SUITES:
        splits, result[name] = benchmarks.prepare(benchmarks.SUITES[name], find, options.validation)
        for split, tasks in splits.items():
            result[name][split] = dict(collections.Counter(task.source for task in tasks))
            texts[output / name / f"{split}.jsonl"] = "".join(map(benchmarks.as_line, tasks))
    try:
        for path, text in texts.items():
            if path.exists() and path.read_bytes() != text.encode():
                raise UsageError(f"{path} holds other data. Remove it, or choose another --output.")
        for path, text in texts.items():
            write_whole(path, text)
    except OSError as error:
        raise UsageError(f"Cannot write --output={output}: {error.strerror}.") from None
    return result
