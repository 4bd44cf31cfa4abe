"""`agentrl plan`."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from agentrl_jax.agents.rules import Limits
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, Values, build, option, require
from agentrl_jax.cli import train
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags
from agentrl_jax.cli.model import LoraOptions, ModelOptions
from agentrl_jax.models.shapes import SHAPES
from agentrl_jax.planning.plan import PHASES, USABLE_SHARE, Recipe, plan
from agentrl_jax.planning.topologies import GIB, parse_topology
from agentrl_jax.training.policy import open_config

_log = logging.getLogger(__name__)
_GPUS_PER_NODE = 8


@dataclasses.dataclass(frozen=True)
class PlanOptions(Options):
    topology: str | None = option(None, "A TPU slice such as v6e:4x4, or GPUs such as h100:8.")


FLAGS = Flags("plan", PlanOptions, *train.GROUPS)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    """It takes the flags of `train`, and reads neither data nor weights."""
    jax.config.update("jax_platforms", "cpu")  # Never claims an accelerator that is here.
    given = FLAGS.given(arguments)
    values: Values = FLAGS.defaults | train.with_preset(given)
    name, devices, model = (
        require(values, "topology"),
        build(DeviceOptions, values),
        require(values, "model"),
    )
    topology = parse_topology(name, devices.memory_fraction)
    if topology.chip.platform == "tpu" and (devices.devices or devices.memory_fraction):
        raise UsageError("--devices and --memory_fraction are for GPUs. Remove them.")
    if devices.devices:
        nodes = -(-topology.chips // _GPUS_PER_NODE)
        topology = topology._replace(
            chips=min(len(devices.devices.split(",")) * nodes, topology.chips)
        )
    config = SHAPES[model] if model in SHAPES and not Path(model).exists() else open_config(model)
    config = build(LoraOptions, values).adapt(config)
    dtype, settings = build(ModelOptions, values).dtype or "bfloat16", train.read_settings(values)
    result = plan(
        Recipe(config, dtype, values["mesh"], build(Limits, values), settings), name, topology
    )
    _log.info("%s", _table(result))
    return result


def _table(result: dict[str, Any]) -> str:
    def row(label: str, *sizes: int | None) -> str:
        cells = (" " * 10 if size is None else f"{size / GIB:10.2f}" for size in sizes)
        return f"  {label:20}{''.join(cells)}".rstrip()

    lines = [
        f"\nGiB per chip on {result['topology']}, by {result['method']}:",
        f"  {'':20}{''.join(f'{phase:>10}' for phase in PHASES)}",
        *(
            row(part, *(size if part in parts else None for parts in PHASES.values()))
            for part, size in result["parts"].items()
        ),
        row("total", *result["phases"].values()),
        row(f"{USABLE_SHARE:.0%} of memory", *[result["limit_per_chip"]] * len(PHASES)),
        f"Trees per wave, if all reach the limits: {result['trees_per_wave']}. Shorter ones share.",
    ]
    if seconds := result["compiler_estimate_s"]:
        times = ", ".join(f"{name} {1000 * s:.3g} ms" for name, s in seconds.items())
        lines.append("The compiler's estimate, without kernels or repeats of loops; not measured:")
        lines.append(f"  {times}")
    return "\n".join(
        [*lines, "It fits." if result["fits"] else "It does not fit.", *result["advice"]]
    )
