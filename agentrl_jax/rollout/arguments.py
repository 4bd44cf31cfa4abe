"""Checks and conversions of what Python callers pass to a sampler or an evaluator."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.playing import program_for
from agentrl_jax.agents.program import Program
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import json_object
from agentrl_jax.base.options import Group, names_of, refuse_unknown
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.memory import from_memory
from agentrl_jax.models import lora
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.model import Model
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.policies import Policies, as_policies

_log = logging.getLogger(__name__)


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise UsageError(f"`model` must be what load_model returns, not {_brief(model)}.")


def check_growth(growth: Any) -> None:
    if not isinstance(growth, Growth):
        raise UsageError(
            f"`growth` must be a Growth, such as preset(name).growth, not {_brief(growth)}."
        )


def as_group(
    group: type[Group], given: Any, argument: str, defaults: Mapping[str, Any] | None = None
) -> Group:
    """Settings from a dictionary, in which `defaults` stand for what it leaves out."""
    if isinstance(given, group):
        return given
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"`{argument}` must be a dictionary of settings, not {_brief(given)}.")
    names = names_of(group)
    refuse_unknown(given or {}, names, f"`{argument}`")
    preferred = {name: value for name, value in (defaults or {}).items() if name in names}
    return group(**{**preferred, **(given or {})})


def as_program(
    model: Model,
    env: Any,
    limits: Any,
    chat_template_args: Mapping[str, Any] | str | None,
    defaults: Mapping[str, Any] | None = None,
) -> Program:
    """The program that plays `env` in the model's tokens. A program is returned as it is.

    `defaults` may hold limits, and `rebuild_context`.
    """
    if isinstance(env, Program):
        if limits:
            raise UsageError("Remove `limits`: a program has its own.")
        if chat_template_args:
            raise UsageError("Remove `chat_template_args`: a program writes its own prompts.")
        return env
    if not isinstance(env, Environment):
        raise UsageError(
            f"`env` must be an Environment, such as make_env returns, not {_brief(env)}."
        )
    if defaults and defaults.get("rebuild_context") and env.context is None:
        env = dataclasses.replace(env, context=from_memory)
    chat = model.chat.with_arguments(json_object(chat_template_args, "chat_template_args"))
    return program_for(
        env, chat, as_group(Limits, limits, "limits", defaults), model.config.context
    )


def as_frozen(frozen: Any, model: Model, program: Program) -> dict[str, Params]:
    """The weights of frozen roles, on the devices."""
    if frozen is not None and not isinstance(frozen, Mapping):
        raise UsageError(f"`frozen` must be a dictionary of weights by role, not {_brief(frozen)}.")
    frozen = dict(frozen or {})
    for role, source in program.frozen_models.items():
        if role not in frozen:
            frozen[role] = frozen_weights(role, source, model)
    for role, weights in frozen.items():
        if role not in program.roles:
            roles = ", ".join(program.roles)
            raise UsageError(f"`frozen` names the role {role!r}. The program's are: {roles}.")
        check_weights(weights, model.config, f"frozen[{role!r}]")
    roles_in_order = [role for role in program.roles if role in frozen]  # The same on every host.
    return {role: model.replicas.share(frozen[role]) for role in roles_in_order}


def frozen_weights(role: str, source: Any, model: Model) -> Params:
    """The weights of a role's own model, in the form that the policy's programs take."""
    if not isinstance(source, Model):
        raise UsageError(f"Give the role {role!r} its model as load_model({source!r}).")
    has_same_tokens = source.chat.tokenizer.token_texts() == model.chat.tokenizer.token_texts()
    if not has_same_tokens or source.config.without_adapter() != model.config.without_adapter():
        raise UsageError(
            f"The model of the role {role!r} has another shape or tokenizer than `model`. "
            "Serve it, and give the role a `script` that asks that server."
        )
    if source.config.lora_base:
        raise UsageError(f"Load the model of the role {role!r} without `continue_adapter`.")
    return dataclasses.replace(model, read_params=source.read_params).weights()


def policies_of(model: Model, program: Program) -> Policies:
    """The model's weights for each policy of the program. Its main one plays any that it lacks."""
    main, others = model.weights(), {}
    for name in program.other_policies:
        if read := model.other_policy(name):
            others[name] = dataclasses.replace(model, read_params=read).weights()
        else:
            _log.warning("`model` has no policy %r, so its main one plays it.", name)
            others[name] = main
    return Policies(main, others)


def check_policies(weights: Any, config: ModelConfig, program: Program) -> None:
    """Raises unless there are weights for each policy that the program trains."""
    policies = as_policies(weights)
    if sorted(policies.others) != program.other_policies:
        raise UsageError(
            f"These roles train several policies ({', '.join(program.other_policies)} and the "
            "main one). Only train(), evaluate() and collect() keep weights for each."
        )
    for each in (policies.main, *policies.others.values()):
        check_weights(each, config)


def as_task_list(tasks: Any) -> list[Task]:
    if isinstance(tasks, str | Mapping) or not isinstance(tasks, Iterable):
        raise UsageError(f"`tasks` must be a list of Task, not {_brief(tasks)}.")
    listed = list(tasks)
    if not listed:
        raise UsageError("`tasks` is empty.")
    for task in listed:
        if not isinstance(task, Task):
            raise UsageError(
                f"`tasks` must hold only Task, not {_brief(task)}. load_tasks makes them."
            )
    return listed


def as_raw_key(key: Any) -> np.ndarray:
    """The two integers of a typed or raw JAX key."""
    if isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    is_array = isinstance(key, jax.Array | np.ndarray)
    if not is_array or key.shape != (2,) or key.dtype != np.uint32:
        raise UsageError(
            f"`key` must be one JAX key of the default kind, such as jax.random.key(0), "
            f"not {_brief(key)}."
        )
    return np.asarray(key)


def check_weights(weights: Any, config: ModelConfig, argument: str = "weights") -> None:
    """Raises unless `weights` has exactly the model's arrays, in their shapes."""
    if not isinstance(weights, Mapping):
        raise UsageError(
            f"`{argument}` must be a dictionary of arrays, such as model.weights() or "
            f"state.policy, not {_brief(weights)}."
        )
    given = _shapes_by_name(weights)
    wanted = _shapes_by_name(lora.policy_shapes(config))
    for name in sorted(given.keys() | wanted.keys()):
        if name not in given:
            raise UsageError(f"`{argument}` lacks the model's {name}.")
        if name not in wanted:
            raise UsageError(f"`{argument}` has {name}, which the model does not.")
        if given[name] != wanted[name]:
            raise UsageError(
                f"`{argument}` has {name} in the shape {given[name]}, "
                f"and the model in {wanted[name]}."
            )


def _shapes_by_name(arrays: Any) -> dict[str, tuple[int, ...]]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.shape(array)
        for path, array in jax.tree.leaves_with_path(arrays)
    }


def _brief(value: Any) -> str:
    if value is None or isinstance(value, str | int | float):
        return f"{value!r:.60}"
    return f"this {type(value).__name__}"
