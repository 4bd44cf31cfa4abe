"""From the blocks' settings to a `Method`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from agentrl_jax.base.bound import Bound
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import json_object
from agentrl_jax.learner import objective as terms
from agentrl_jax.learner.correction import Corrected
from agentrl_jax.learner.objective import Objective
from agentrl_jax.methods.blocks import CREDITS, KINDS, LOSSES
from agentrl_jax.methods.conflicts import refuse_conflicts
from agentrl_jax.methods.credit import CreditRule
from agentrl_jax.methods.method import Method
from agentrl_jax.methods.named_stages import named_stage
from agentrl_jax.methods.options import MethodOptions
from agentrl_jax.methods.stages import filters, replay, schedules, shaping, signals
from agentrl_jax.methods.stages.named import NamedStage
from agentrl_jax.methods.stages.stage import Stage
from agentrl_jax.methods.user_functions import UserFunction
from agentrl_jax.rollout.growth import Growth


def compose(options: MethodOptions, sampler_defaults: Mapping[str, Any]) -> Method:
    """The method that the settings describe. `sampler_defaults` become `Growth.defaults`."""
    named = named_stage(options)
    stages = _stages(options)
    if isinstance(named, NamedStage) and named.comes_first:
        stages = (named, *stages)
    elif named:
        stages = (*stages, named)
    growth = dataclasses.replace(_growth(options), defaults=dict(sampler_defaults))
    objective = _objective(options, stages)
    if isinstance(named, NamedStage):
        growth, objective = named.adapt_growth(growth), named.adapt_objective(objective)
    method = Method(growth=growth, stages=stages, credit=_credit(options), objective=objective)
    refuse_conflicts(options, method)
    return method


def _growth(options: MethodOptions) -> Growth:
    chains, branches = options.chains, options.branches
    branching = _function(options, "branching")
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
    block = CREDITS.get(options.credit)
    return CreditRule(
        function=_function(options, "credit"),
        reads_signal=options.scoring_pass not in (None, "teacher"),
        needs_scores=block is not None and block.needs_scores,
        clip_beta=options.clip_beta,
        reads_call_rewards=block is not None and block.reads_call_rewards,
    )


def _objective(options: MethodOptions, stages: tuple[Stage, ...]) -> Objective:
    parts = [_policy_term(options)]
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
        whole_rows=options.loss not in ("turn", "ppo", "plain", "cispo", "chunk"),
        turns_once=options.turns_once,
        entropy_scaling=options.entropy_scaling,
        left_to_train=tuple(f"the stage {stage.name}" for stage in stages),
    )


def _policy_term(options: MethodOptions) -> terms.Term:
    loss = _function(options, "loss")
    surrogate = terms.Surrogate(loss, terms.asks_of(loss))
    match options.correction:
        case "truncate":
            return Corrected(surrogate, options.correction_high or 2.0)
        case "mask":
            return Corrected(surrogate, options.correction_high or 5.0, options.correction_low)
    return surrogate


def _function(options: MethodOptions, kind: str) -> Callable[..., Any]:
    """The block that the setting `kind` names, or a user's function, with its settings bound."""
    if own := UserFunction.of(kind, vars(options)):
        return own.bound(options)
    name = getattr(options, kind)
    if json_object(getattr(options, f"{kind}_args"), f"{kind}_args"):
        raise UsageError(f"`{kind}_args` is for your own function, not for `{kind}={name}`.")
    block = KINDS[kind].blocks[name]
    values = {key: getattr(options, setting) for key, setting in block.settings.items()}
    chosen = {key: value for key, value in values.items() if value is not None}
    return Bound(block.function, **chosen)
