"""The base of the stages that the setting `stage` names."""

import dataclasses
from typing import ClassVar

from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs.environment import is_plain, refuse_side_effects
from agentrl_jax.learner.objective import Objective
from agentrl_jax.methods.stages.stage import Situation, Stage, lacking
from agentrl_jax.rollout.growth import Growth


@dataclasses.dataclass(frozen=True)
class NamedStage(Stage):
    """A field that is named after a setting gets that. `stage_args` gives the others."""

    comes_first: ClassVar[bool] = False  # It chooses what is grown, so the others must wrap it.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kinds = {int: (int,), float: (int, float)}.get(field.type)  # type: ignore[arg-type]
            if kinds and not (type(value) in kinds and value >= field.metadata.get("low", 0)):
                kind = "a whole number" if field.type is int else "a number"
                least = field.metadata.get("low", 0)
                raise UsageError(f"`stage_args`: {field.name} must be {kind} of at least {least}.")

    def adapt_growth(self, growth: Growth) -> Growth:
        """Unless a stage says otherwise, it needs trees that are only chains."""
        if growth.rounds:
            raise UsageError(f"`stage={self.name}` works on whole chains. Set `rounds=0`.")
        return growth

    def adapt_objective(self, objective: Objective) -> Objective:
        return objective


def positive(default: int) -> int:
    return dataclasses.field(default=default, metadata={"low": 1})


def need_repeatable(situation: Situation) -> None:
    """For a stage that grows paths from the prefixes of others, whose tools then run again."""
    need_own_prompt(situation)
    refuse_side_effects(situation.env)


def need_own_prompt(situation: Situation) -> None:
    if not is_plain(situation.env):
        raise lacking("one environment with its own prompt, and no agent, program or mix")
