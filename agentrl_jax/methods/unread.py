"""Which settings a method reads, so that one which is given in vain can be named."""

import dataclasses
from typing import Any

from agentrl_jax.base.options import names_of
from agentrl_jax.methods.blocks import KINDS
from agentrl_jax.methods.method import Method
from agentrl_jax.methods.options import MethodOptions
from agentrl_jax.methods.user_functions import UserFunction

# The settings that every method reads, if only to see that their block is off.
_ALWAYS_READ = {
    *("chains", "rounds", "leaves", "leaves_per_chain", "credit", "signal", "loss", "clip_beta"),
    *("aggregation", "turns_once", "kl_weight", "entropy_weight", "entropy_scaling"),
    *("length_buffer", "shaping", "refills", "keep_fraction", "replay", "turn_caps"),
    *("steps_per_turn", "corridor_penalty", "last_turn_first", "correction", "stage"),
    "stage_args",
}


def unread_settings(options: MethodOptions, method: Method) -> set[str]:
    """The names of the settings that change nothing in `method`, which was made from `options`."""
    read = _ALWAYS_READ | settings_of_block(options, "credit") | settings_of_block(options, "loss")
    if options.rounds:
        read |= {"branches", "branching"} | settings_of_block(options, "branching")
    if options.scoring_pass == "critic":
        read |= {"critic_learning_rate", "value_weight"}
    if options.correction in ("truncate", "mask"):
        read.add("correction_high")
    if options.correction == "mask":
        read.add("correction_low")
    for stage in method.stages:
        read |= _settings_of_stage(stage)
    return (names_of(MethodOptions) - read) | _without_effect(options)


def settings_of_block(options: MethodOptions, kind: str) -> set[str]:
    """The settings that the function of "branching", "credit" or "loss" takes."""
    if own := UserFunction.of(kind, vars(options)):
        return own.settings() | {f"{kind}_args"}
    return set(KINDS[kind].blocks[getattr(options, kind)].settings.values())


def _settings_of_stage(stage: Any) -> set[str]:
    """A built-in stage is a dataclass whose fields are named after the settings that it reads."""
    is_ours = type(stage).__module__.startswith("agentrl_jax.")
    return {field.name for field in dataclasses.fields(stage)} if is_ours else set()


def _without_effect(options: MethodOptions) -> set[str]:
    """The settings that a block takes, but that another setting makes idle."""
    idle = set()
    if options.credit == "tree" and options.advantage_mode == "vanilla":
        idle |= {"value_mode", "normalize_leaves"}
    if options.branching == "adaptive" and options.rounds > 1:  # Its budget decides the rounds.
        idle.add("rounds")
    if options.turn_caps and "," not in options.turn_caps:
        idle.add("cap_steps")
    return idle
