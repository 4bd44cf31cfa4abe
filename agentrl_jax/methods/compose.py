"""From the blocks' settings to a `Method`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from agentrl_jax.base.bound import Bound
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import json_object, load
from agentrl_jax.base.options import names_of
from agentrl_jax.learner import objective as terms
from agentrl_jax.learner.objective import Objective
from agentrl_jax.methods.blocks import BRANCHINGS, CREDITS, LOSSES, Block
from agentrl_jax.methods.conflicts import refuse_conflicts
from agentrl_jax.methods.credit import CreditRule
from agentrl_jax.methods.hashing import hashable
from agentrl_jax.methods.method import Method
from agentrl_jax.methods.options import MethodOptions
from agentrl_jax.methods.stages import filters, replay, schedules, shaping, signals
from agentrl_jax.methods.stages.stage import Stage
from agentrl_jax.rollout.growth import Growth

# The settings that every method reads, if only to see that their block is off.
_ALWAYS_READ = {
    *("chains", "rounds", "leaves", "leaves_per_chain", "credit", "signal", "loss", "clip_beta"),
    *("aggregation", "turns_once", "kl_weight", "entropy_weight", "entropy_scaling"),
    *("length_buffer", "shaping", "refills", "keep_fraction", "replay", "turn_caps"),
    *("steps_per_turn", "corridor_penalty", "last_turn_first"),
}


def compose(options: MethodOptions, sampler_defaults: Mapping[str, Any]) -> Method:
    """The method that the settings describe. `sampler_defaults` become `Growth.defaults`."""
    stages = _stages(options)
    method = Method(
        growth=dataclasses.replace(_growth(options), defaults=dict(sampler_defaults)),
        stages=stages,
        credit=_credit(options),
        objective=_objective(options, stages),
    )
    refuse_conflicts(options, method)
    return method


def unread_settings(options: MethodOptions) -> set[str]:
    """The names of the settings that no block of this method reads."""
    read = set(_ALWAYS_READ)
    read |= _settings_of("credit", options.credit, CREDITS)
    read |= _settings_of("loss", options.loss, LOSSES)
    if options.rounds:
        read |= {"branches", "branching"}
        read |= _settings_of("branching", options.branching, BRANCHINGS)
    if options.scoring_pass == "critic":
        read |= {"critic_learning_rate", "value_weight"}
    for stage in _stages(options):
        read |= _settings_of_stage(stage)
    return names_of(MethodOptions) - read


def _settings_of_stage(stage: Any) -> set[str]:
    """A built-in stage is a dataclass whose fields are named after the settings that it reads."""
    return {field.name for field in dataclasses.fields(stage)}


def _growth(options: MethodOptions) -> Growth:
    chains, branches = options.chains, options.branches
    branching = _function(options, "branching", BRANCHINGS, ("turns", "key"), count=1)
    plain = Growth(chains, options.rounds, branches, branching)
    if not options.rounds:
        return plain
    match options.branching:
        case "subtree":
            return dataclasses.replace(plain, branches=chains * branches)
        case "every_turn":
            return dataclasses.replace(
                plain, branches=0, branches_per_turn=chains * branches, single_turns=True
            )
        case "failures":
            attempts = sum(branches**retry for retry in range(options.rounds + 1))
            last_round = chains * branches**options.rounds
            return dataclasses.replace(
                plain, branches=last_round, budget=chains * attempts, retries=True
            )
        case "adaptive":  # Each new chain may live through all its turns before the next begins.
            budget = options.path_budget
            return dataclasses.replace(
                plain, rounds=1, rounds_per_turn=budget, budget=budget, head_entropy=True
            )
    return plain


def _stages(options: MethodOptions) -> tuple[Stage, ...]:
    """In the order in which they are applied."""
    stages: list[Stage] = []
    caps = schedules.TurnCaps(options.turn_caps, options.cap_steps) if options.turn_caps else None
    if caps:
        stages.append(caps)
    if options.steps_per_turn:
        stages.append(schedules.GrowingHorizon(options.steps_per_turn))
    if options.refills is not None:
        stages.append(filters.Refill(options.refills, options.refill_after))
    if options.shaping == "abstention":
        stages.append(shaping.Abstention(options.abstention_cap, options.abstention_patience))
    if options.shaping == "likeness":
        stages.append(shaping.Likeness(options.likeness_weight, options.similarity))
    if options.length_buffer:
        stages.append(shaping.LengthPenalty(options.length_buffer))
    if options.keep_fraction < 1:
        stages.append(filters.MostVaried(options.keep_fraction))
    if options.leaves or options.leaves_per_chain:
        stages.append(filters.ChooseRows(options.leaves, options.leaves_per_chain))
    if options.replay:
        stages.append(replay.Replay(options.replay))
    if options.scoring_pass == "teacher":
        stages.append(signals.Teacher(options.teacher))
    elif options.scoring_pass:
        stages.append(signals.BY_NAME[options.scoring_pass])
    if options.corridor_penalty:
        corridor = schedules.Corridor(
            corridor_penalty=options.corridor_penalty,
            corridor_low=options.corridor_low,
            corridor_high=options.corridor_high,
            corridor_steps=options.corridor_steps,
            entropy_weight=options.entropy_weight,
            caps=caps,
        )
        stages.append(corridor)
    if options.last_turn_first:
        stages.append(schedules.LastTurnFirst())
    return tuple(stages)


def _credit(options: MethodOptions) -> CreditRule:
    return CreditRule(
        function=_function(options, "credit", CREDITS, ("turns",)),
        reads_signal=options.scoring_pass not in (None, "teacher"),
        needs_scores=options.credit in CREDITS and CREDITS[options.credit].needs_scores,
        clip_beta=options.clip_beta,
    )


def _objective(options: MethodOptions, stages: tuple[Stage, ...]) -> Objective:
    loss = _function(options, "loss", LOSSES, ("logprobs", "old", "advantages", "ids", "weights"))
    parts: list[terms.Term] = [terms.Surrogate(loss, terms.asks_of(loss))]
    if options.entropy_weight:
        parts.append(terms.EntropyBonus(options.entropy_weight))
    if options.kl_weight:
        parts.append(terms.KlPenalty(options.kl_weight))
    if options.scoring_pass == "critic":
        parts.append(terms.CriticError(options.value_weight, options.critic_learning_rate))
    is_only_our_surrogate = options.loss in LOSSES and len(parts) == 1
    return Objective(
        terms=tuple(parts),
        aggregation=options.aggregation,
        needs_advantage=is_only_our_surrogate and not options.entropy_scaling,
        whole_rows=options.loss not in ("turn", "ppo"),
        turns_once=options.turns_once,
        entropy_scaling=options.entropy_scaling,
        left_to_train=tuple(f"the stage {stage.name}" for stage in stages),
    )


def _settings_of(kind: str, name: Any, blocks: Mapping[str, Block]) -> set[str]:
    return set(blocks[name].settings.values()) if name in blocks else {f"{kind}_args"}


def _function(
    options: MethodOptions, kind: str, blocks: Mapping[str, Block], inputs: tuple, **keywords: Any
) -> Callable[..., Any]:
    """The block that the setting `kind` names, or a user's function, with its settings bound.

    A user's function must accept `inputs` and `keywords`.
    """
    name = getattr(options, kind)
    arguments = json_object(getattr(options, f"{kind}_args"), f"{kind}_args")
    if name in blocks:
        if arguments:
            raise UsageError(f"`{kind}_args` is for your own function, not for `{kind}={name}`.")
        values = {key: getattr(options, setting) for key, setting in blocks[name].settings.items()}
        chosen = {key: value for key, value in values.items() if value is not None}
        return Bound(blocks[name].function, **chosen)
    if isinstance(name, str) and ":" not in name:
        raise UsageError(f"`{kind}={name}`: use {', '.join(blocks)} or package.module:function.")
    function = load(name, kind)
    try:
        signature = inspect.signature(function)
        offered = {"round", "axis_name", *terms.asks_of(function)} & signature.parameters.keys()
        signature.bind(*inputs, **keywords, **dict.fromkeys(offered) | arguments)
    except TypeError as error:
        raise UsageError(f"`{kind}={name}` with its `{kind}_args`: {error}.") from None
    return functools.partial(function, **arguments) if arguments else hashable(function)
