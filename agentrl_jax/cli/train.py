"""`agentrl train`."""

from collections.abc import Sequence
from typing import Any

from agentrl_jax.cli import process
from agentrl_jax.cli.devices import DeviceOptions, connect_for_training
from agentrl_jax.cli.flags import Flags
from agentrl_jax.training.settings import TRAIN_GROUPS
from agentrl_jax.training.train import train

FLAGS = Flags("train", *TRAIN_GROUPS, DeviceOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    settings = connect_for_training(FLAGS.given(arguments))
    unset: dict[str, Any] = dict.fromkeys(("model", "env", "tasks", "method", "run_dir", "steps"))
    with process.saving_on_sigterm():
        return train(**unset | settings)
