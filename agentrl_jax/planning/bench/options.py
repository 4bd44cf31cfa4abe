"""The settings of `agentrl bench`."""

import dataclasses

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.shapes import SHAPES, SMOLLM2_135M
from agentrl_jax.planning.bench.workloads import WORKLOADS, SampledWorkload, Workload

_SIZES = ("prompts_per_step", "prompt_tokens", "turn_tokens")


@dataclasses.dataclass(frozen=True)
class BenchOptions(Options):
    workload: str = option(
        "w1",
        "The work to time. w3 plays the task of the sft run that `model` names.",
        choices=list(WORKLOADS),
    )
    steps: int = option(7, "How many steps to run.", low=1)
    discard: int = option(2, "How many first steps to leave out of the medians.", low=0)
    shape: str | None = option(
        None,
        "Use random weights of this model's shape, in place of `model`. If both are unset, the "
        "shape is Qwen3-4B's for the workload paper, and otherwise SmolLM2's.",
        choices=list(SHAPES),
    )
    layers: int | None = option(None, "Cut the random model to this many layers.", low=1)
    prompts_per_step: int | None = option(
        None, "The trees in each step, in place of the workload's number.", low=1
    )
    chains: int | None = option(
        None, "The chains in each tree, in place of the workload's number.", low=1, high=4096
    )
    prompt_tokens: int | None = option(
        None, "The length of a prompt, in place of the workload's.", low=1
    )
    turn_tokens: int | None = option(
        None, "The tokens that a turn samples, in place of the workload's number.", low=1
    )
    max_staleness: int = option(
        0, "For slow_tools, also time rollouts whose trees may carry over so many steps.", low=0
    )
    latency_scale: float = option(
        1.0, "For slow_tools, make every tool call take so many times as long.", low=0.001
    )
    host_only: bool = option(
        False, "Run the real scheduler and packer, with stand-ins for the devices' programs."
    )
    topology: str | None = option(
        None, "The hardware that `host_only` stands in for, as in plan. If unset, it is h100:8."
    )
    profile: bool = option(False, "Run one more step, and write its JAX trace under `run_dir`.")
    run_dir: str = option(
        "out/bench", "The folder for the trace of `profile`. Nothing else is written there."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.discard >= self.steps:
            raise UsageError(f"`steps={self.steps}` must be more than `discard={self.discard}`.")
        if self.max_staleness and self.workload != "slow_tools":
            raise UsageError("`max_staleness` needs `workload=slow_tools`.")
        if self.latency_scale != 1 and self.workload != "slow_tools":
            raise UsageError("`latency_scale` needs `workload=slow_tools`.")
        if self.topology and not self.host_only:
            raise UsageError("`topology` needs `host_only`. Without it, the real devices are used.")
        if self.host_only and self.workload in ("w3", "slow_tools"):
            raise UsageError(f"`workload={self.workload}` needs a model. Remove `host_only`.")

    @property
    def random_shape(self) -> str:
        return self.shape or getattr(WORKLOADS[self.workload], "shape", SMOLLM2_135M)

    def sized_workload(self) -> Workload | SampledWorkload:
        usual = WORKLOADS[self.workload]
        sizes = {name: getattr(self, name) for name in _SIZES if getattr(self, name)}
        for name in sizes:
            if not hasattr(usual, name):
                raise UsageError(f"`workload={self.workload}` fixes no lengths. Remove `{name}`.")
        overrides = {**usual.overrides, **({"chains": self.chains} if self.chains else {})}
        return dataclasses.replace(usual, overrides=overrides, **sizes)

    def random_config(self) -> ModelConfig:
        config = SHAPES[self.random_shape]
        layers = self.layers or config.num_hidden_layers
        return dataclasses.replace(config, num_hidden_layers=layers)
