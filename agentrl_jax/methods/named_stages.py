"""From the settings `stage` and `stage_args` to a stage."""

import dataclasses
from typing import TYPE_CHECKING

from agentrl_jax.base.errors import UsageError, blamed
from agentrl_jax.base.imports import json_object, load
from agentrl_jax.base.options import refuse_unknown
from agentrl_jax.methods.stages import allocating, distilling, forks, guidance, joint
from agentrl_jax.methods.stages.named import NamedStage
from agentrl_jax.methods.stages.stage import Stage

if TYPE_CHECKING:
    from agentrl_jax.methods.options import MethodOptions

STAGES: dict[str, type[NamedStage]] = {
    "token_forks": forks.TokenForks,
    "revise_turns": forks.ReviseTurns,
    "expert_starts": guidance.ExpertStarts,
    "expert_labels": guidance.ExpertLabels,
    "turn_budget": distilling.TurnBudget,
    "guided_critic": distilling.GuidedCritic,
    "allocate": allocating.Allocate,
    "joint_actions": joint.JointActions,
}


def named_stage(options: "MethodOptions") -> Stage | None:
    """One of ours, or an instance of a user's class. None if `stage` is "none"."""
    name, arguments = options.stage, json_object(options.stage_args, "stage_args")
    if name == "none":
        if arguments:
            raise UsageError("`stage_args` needs a `stage`.")
        return None
    if isinstance(name, str) and name in STAGES:
        fields = [field.name for field in dataclasses.fields(STAGES[name])]
        settings = {field: getattr(options, field) for field in fields if hasattr(options, field)}
        own = [field for field in fields if field not in settings]
        refuse_unknown(arguments, own, f"`stage={name}`, in its `stage_args`,")
        return STAGES[name](**settings, **arguments)
    if isinstance(name, str) and ":" not in name:
        raise UsageError(f"`stage={name}`: use {', '.join(STAGES)} or package.module:Class.")
    kind = load(name, "stage")
    if not (isinstance(kind, type) and issubclass(kind, Stage)):
        raise UsageError(f"`stage={name}` must be a subclass of Stage, not {kind!r:.60}.")
    with blamed(f"`stage={name}` with its `stage_args`"):
        return kind(**arguments)
