"""From a method's name, and the settings that override it, to a `Method`."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from agentrl_jax.agents.limits import Limits
from agentrl_jax.base.arguments import expect
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import load
from agentrl_jax.base.options import (
    Values,
    build,
    defaults_of,
    refuse_unknown,
    report_unread,
    warn_of_setting,
)
from agentrl_jax.envs.recorded import is_lost
from agentrl_jax.methods.compose import compose
from agentrl_jax.methods.hashing import hashable
from agentrl_jax.methods.method import Method
from agentrl_jax.methods.options import MethodOptions
from agentrl_jax.methods.table import PRESETS
from agentrl_jax.methods.unread import unread_settings
from agentrl_jax.methods.user_functions import user_functions
from agentrl_jax.rollout.sampling import Sampling

_OF_THE_SAMPLER = ("max_turns", "temperature", "rebuild_context")
# A preset's settings for a block go when the block is replaced.
_SETTINGS_OF = {
    "branching": ("branching_args", "split_budget"),
    "credit": ("credit_args", "gamma", "lam", "step_weight", "invalid_cost"),
    "loss": ("loss_args", "keep_gradient"),
    "stage": ("stage_args",),
}
_HOLD_OBJECTS = ("method", *_SETTINGS_OF, *(f"{block}_args" for block in _SETTINGS_OF))


def preset(name: str, **overrides: Any) -> Method:
    """A published method, with any of its settings changed.

    For example, `preset("grpo", chains=8, kl_weight=0)` or `preset("at2po", credit=my_credit)`.

    Args:
      name: a name from `agentrl methods`, or "package.module:name" of a dictionary of settings.
      **overrides: the method's settings, named as the flags of `agentrl train` are, and also
        `max_turns`, `temperature` and `rebuild_context`. Each of `branching`, `credit` and `loss`
        may be a function, which gets those of its block's settings that it has parameters for.
        A setting that the method would not read is an error.

    Returns:
      A `Method`, with the fields `growth`, `stages`, `credit` and `objective`.
    """
    expect("name", name, str, 'the name of a method, such as "at2po"')
    known = [*defaults_of(MethodOptions), *_OF_THE_SAMPLER]
    refuse_unknown(overrides, known, "preset")
    given = {"method": name, **overrides}
    values = with_own_defaults(with_preset(given), given)
    method = method_of(values, given)
    run_settings = {key: x for key, x in values.items() if key not in ("method", *known)}
    others = tuple(f"the setting {key}" for key in run_settings)
    left_to_train = method.objective.left_to_train + others
    objective = dataclasses.replace(method.objective, left_to_train=left_to_train)
    method = dataclasses.replace(method, objective=objective, run_settings=run_settings)
    object.__setattr__(method, "settings", given)
    return method


def with_preset(given: Values) -> Values:
    """Adds the settings of the `method` in `given`, but for those of blocks that it replaces."""
    settings = preset_settings(given.get("method", "at2po"))
    for block, of_the_block in _SETTINGS_OF.items():
        if given.get(block) not in (None, settings.get(block)):
            settings = {name: x for name, x in settings.items() if name not in of_the_block}
    return settings | given


def with_own_defaults(values: Values, given: Collection[str]) -> Values:
    """Puts the defaults of a user's functions in the place of ours, and of our preset's.

    The settings then say what those functions see. It imports them.

    Args:
      values: the settings, with their preset's.
      given: the names of those that stay, as do those of a user's preset that is given.
    """
    if any(is_lost(values.get(name)) for name in _HOLD_OBJECTS):
        return values  # The caller must give those again, and is told so.
    chosen = {*given, *_users_preset(values, given)}
    defaults: dict[str, Any] = {}
    for function in user_functions(values):
        defaults |= function.own_defaults()
    return values | {name: value for name, value in defaults.items() if name not in chosen}


def preset_settings(name: str) -> Values:
    """A user's preset is a dictionary of settings. Its "method" names one of ours to start from."""
    base, changes = _base_and_changes(name)
    return PRESETS[base] | changes


def method_of(values: Values, given: Collection[str] = ()) -> Method:
    """The method of settings that include their preset's. Those `given` must all be read."""
    functions = {
        name: hashable(values[name]) for name in _SETTINGS_OF if callable(values.get(name))
    }
    options = build(MethodOptions, values | functions)
    if values.get("max_staleness") and options.correction is None:
        options = dataclasses.replace(options, correction="truncate")
    for_sampler = {name: values[name] for name in _OF_THE_SAMPLER if name in values}
    build(Limits, for_sampler)
    build(Sampling, for_sampler)
    method = compose(options, for_sampler)
    _name_unread(options, unread_settings(options, method), values, given)
    _name_overruled(options, given)
    return method


def _name_unread(
    options: MethodOptions, unread: set[str], values: Values, given: Collection[str]
) -> None:
    """Passes over a value that our preset has anyway, since a run's record gives every setting."""
    for name in sorted(unread & {*given, *_users_preset(values, given)}):
        base, _ = _base_and_changes(values.get("method", "at2po"))
        value = getattr(options, name)
        if value == (defaults_of(MethodOptions) | PRESETS[base])[name]:
            continue
        if name in given:
            report_unread(f"Nothing in this method reads `{name}={value}`.")
        elif name in values:
            warn_of_setting(f"Nothing in this method reads its preset's `{name}={value}`.")


def _name_overruled(options: MethodOptions, given: Collection[str]) -> None:
    for function in user_functions(vars(options)):
        for name in sorted(function.overruled(options).intersection(given)):
            report_unread(
                f"Your {function.kind} function does not get `{name}={getattr(options, name)}`. "
                f"Set it in `{function.kind}_args` instead."
            )


def _users_preset(values: Values, given: Collection[str]) -> Values:
    """What a user's preset changes in ours. A run that resumes from its record needs no preset."""
    if "method" not in given:
        return {}
    _, changes = _base_and_changes(values["method"])
    return changes


def _base_and_changes(name: str) -> tuple[str, Values]:
    """The name of one of our presets, and the settings that a user's adds to it."""
    if name in PRESETS:
        return name, {}
    if ":" not in name:
        raise UsageError(
            f"`method={name}`: use one of {', '.join(PRESETS)}, or package.module:name."
        )
    settings = load(name, "method")
    if not isinstance(settings, Mapping):
        raise UsageError(f"`method={name}` must be a dictionary of flags, not {settings!r:.60}.")
    base = settings.get("method", "at2po")
    if base not in PRESETS:
        raise UsageError(f"`method={name}` starts from {base!r}, which is no preset.")
    return base, {key: x for key, x in settings.items() if key != "method" and x is not None}
