"""`agentrl eval`."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, option, require
from agentrl_jax.base.progress import progress
from agentrl_jax.cli import endpoint, process
from agentrl_jax.cli import tasks as task_flags
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags
from agentrl_jax.cli.model import CheckpointOptions, ModelOptions
from agentrl_jax.evaluation.evaluator import Evaluator, evaluate_served
from agentrl_jax.evaluation.summary import table
from agentrl_jax.parallel import hosts
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.runs.folder import write_lines
from agentrl_jax.runs.storage import locate
from agentrl_jax.training.policy import open_policy

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EvalOptions(Options):
    seed: int = option(0, "For sampling, at a temperature above 0.", low=0)
    samples: int = option(1, "Paths per task. More than one gives pass@k.", low=1, high=4096)
    predictions: str | None = option(None, "A JSON Lines file to write, with every episode.")


FLAGS = Flags(
    "eval",
    *(
        ModelOptions,
        CheckpointOptions,
        endpoint.EndpointOptions,
        *task_flags.GROUPS,
        EvalOptions,
        Sampling,
        EngineOptions,
        DeviceOptions,
    ),
    temperature=0.0,
)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values = task_flags.with_recorded_task(FLAGS, FLAGS.given(arguments))
    if values["endpoint"]:
        process.stay_on_cpu()
    build(DeviceOptions, values).connect(deterministic=values["deterministic"])
    name, dtype = require(values, "model"), build(ModelOptions, values).compute_dtype
    sampling, engine = build(Sampling, values), build(EngineOptions, values)
    options, replicas = build(EvalOptions, values), MeshReplicas.parse(values["mesh"])
    if options.samples > 1 and not sampling.temperature:
        raise UsageError("Greedy samples are all equal. With --samples, set a --temperature.")
    step = build(CheckpointOptions, values).choose(name)
    _write(options.predictions, None)
    env, tasks = (setup := task_flags.Setup(values)).evaluation()
    policy = open_policy(name, step, with_weights=not values["endpoint"])
    rules = setup.rules(env, policy)
    if server := endpoint.connect(values, rules):
        with progress("eval", len(tasks)) as advance:
            summary, rows = evaluate_served(rules, server, tasks, engine, options.samples, advance)
    else:
        evaluator = Evaluator(
            policy.config, dtype, replicas, rules, tasks, sampling, engine, options.samples
        )
        with progress("eval", len(hosts.own_share(len(evaluator.tasks)))) as advance:
            summary, rows = evaluator(replicas.share(policy.read_params()), options.seed, advance)
    _write(options.predictions, rows)
    _log.info("\n%s\n", table(summary))
    return summary | setup.report


def _write(name: str | None, rows: list[dict[str, Any]] | None) -> None:
    """Without rows, it only tries the place, so that no evaluation is lost for want of one."""
    if not name or not hosts.is_first():
        return
    try:
        if (path := locate(name)).exists() and path.read_bytes()[:8] not in (b"", b'{"task":'):
            raise UsageError(f"--predictions={name} holds something else. Choose another file.")
        if rows or not path.exists():
            write_lines(path, rows or [])
    except OSError as error:
        raise UsageError(f"Cannot write --predictions={name}: {error.strerror}.") from None
