"""Trains `lookup` with AT²PO under `jax.pmap`, with the bodies that `agentrl train` jits.

    JAX_NUM_CPU_DEVICES=2 python experiments/pmap_lookup.py --model=out/quickstart/warm_start

It takes the flags of `agentrl train`, with the quick start's settings as defaults. It prints each
step's metrics and writes no run folder.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from agentrl_jax.base.options import require
from agentrl_jax.cli import quickstart, train
from agentrl_jax.cli.flags import as_arguments
from agentrl_jax.cli.tasks import Setup
from agentrl_jax.parallel.hardware import local_chip
from agentrl_jax.parallel.replicas import has_replica_axis
from agentrl_jax.parallel.sharding import DATA, FSDP, TENSOR
from agentrl_jax.runs.folder import to_json
from agentrl_jax.training.policy import open_policy
from agentrl_jax.training.reinforce import Reinforce


class PmapReplicas:
    """`agentrl_jax.parallel.replicas.Replicas`, with one replica per local device."""

    def __init__(self, count: int | None = None):
        self.count, self.chip = count or jax.local_device_count(), local_chip()
        self.shape = {DATA: self.count, FSDP: 1, TENSOR: 1}

    def share(self, values: Any) -> Any:
        return values  # `in_axes=None` broadcasts them.

    localize = share

    def local(self) -> "PmapReplicas":
        return self

    def compile(
        self, body: Callable[..., Any], inputs: tuple, outputs: Any, donate: Sequence[int] = ()
    ) -> Callable[..., Any]:
        def axes(specs: Any) -> Any:
            return jax.tree.map(lambda spec: 0 if has_replica_axis(spec) else None, specs)

        mapped = jax.pmap(
            lambda _, *arguments: body(*arguments),
            DATA,
            in_axes=(0, *axes(inputs)),
            out_axes=axes(outputs),
        )
        return functools.partial(mapped, np.arange(self.count))  # `pmap` must map over something.


def main(arguments: Sequence[str]) -> None:
    values = train.FLAGS.parse([*as_arguments(quickstart.WORLD | quickstart.AT2PO), *arguments])
    policy, setup = open_policy(require(values, "model")), Setup(values)
    env, tasks = setup.training(values["seed"])
    config, rules, settings = policy.config, setup.rules(env, policy), train.read_settings(values)
    trainer = Reinforce(config, values["dtype"], PmapReplicas(), rules, tasks, settings)
    state, position = trainer.updater.start(policy.read_params()), 0
    for step in range(1, values["steps"] + 1):
        state, position, metrics, _ = trainer.step(state, step, position)
        print(to_json({"step": step, **metrics}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
