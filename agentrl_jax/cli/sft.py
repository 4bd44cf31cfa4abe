"""`agentrl sft`."""

from collections.abc import Sequence
from typing import Any

from agentrl_jax.cli import process
from agentrl_jax.cli.devices import DeviceOptions, connect_for_training
from agentrl_jax.cli.flags import Flags
from agentrl_jax.training.settings import SFT_DEFAULTS, SFT_GROUPS
from agentrl_jax.training.supervise import supervise

FLAGS = Flags("sft", *SFT_GROUPS, DeviceOptions, **SFT_DEFAULTS)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    settings = connect_for_training(FLAGS.given(arguments))
    unset: dict[str, Any] = dict.fromkeys(("model", "env", "tasks", "run_dir", "steps"))
    with process.saving_on_sigterm():
        return supervise(**unset | settings)
