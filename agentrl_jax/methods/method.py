"""A method is a value: how its trees grow, its stages, its credit and its objective."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl_jax.base.arguments import expect
from agentrl_jax.estimators import Credit, Turns
from agentrl_jax.learner.objective import Objective
from agentrl_jax.methods.stages.stage import Stage
from agentrl_jax.rollout.growth import Growth


@dataclasses.dataclass(frozen=True, repr=False)
class Method:
    """Everything in which two methods may differ. `dataclasses.replace` swaps any part.

    Attributes:
      growth: the shape of its trees, for a `Sampler`.
      stages: what `train` does to a batch between growing it and giving it credit, in order.
      credit: a function from one tree's `Turns` to its `Credit`, for `give_credit`.
      objective: what an update minimises, for a `Learner`.
      run_settings: what a user's preset sets beyond the method, such as `learning_rate`.
      settings: the arguments of `preset` that made it. None once a part has been replaced.
    """

    growth: Growth
    stages: Sequence[Stage]
    credit: Callable[[Turns], Credit]
    objective: Objective
    run_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    settings: Mapping[str, Any] | None = dataclasses.field(default=None, init=False, compare=False)

    def __post_init__(self) -> None:
        expect("growth", self.growth, Growth, "a method's growth")
        expect("stages", self.stages, Sequence, "a list of stages")
        for stage in self.stages:
            expect("stages", stage, Stage, "instances of subclasses of Stage")
        expect("credit", self.credit, Callable, "a function from Turns to Credit")
        expect("objective", self.objective, Objective, "a method's, as of preset(name, loss=mine)")

    def __repr__(self) -> str:
        given = "".join(f"{name}={value!r}, " for name, value in (self.settings or {}).items())
        return f"Method({given}stages={[stage.name for stage in self.stages]})"
