"""The roles of a program or an agent, and whose weights speak for each."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl_jax.base.arguments import expect_function, whole_number, wrong_type
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import json_object, load
from agentrl_jax.base.options import refuse_unknown
from agentrl_jax.tools.tool import Tool, as_tool

POLICY = "policy"  # The main policy, and the role of a program that has only one.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Role:
    """One speaker in an episode. Unless it says otherwise, it trains the main policy.

    Attributes:
      instruction: begins its system message.
      tools: typed functions with docstrings, which `team.ask` runs for it.
      policy: the name of the weights that it trains. Roles with the same name share them. Each name
        has its own adapter or, without LoRA, its own copy of the model.
      model: a frozen model that speaks for it, as a name or from `load_model`. It must have the
        shape and the tokenizer of the model that is trained.
      script: `script(messages)` returns its reply as text, and no model is run.
      max_tokens: the most in one reply.
      max_turns: in one `team.ask`, how many of its replies may call tools.
    """

    instruction: str = ""
    tools: Sequence[Callable[..., Any] | Tool] = ()
    policy: str = POLICY
    model: Any = None
    script: Callable[[list[dict[str, Any]]], Any] | None = None
    max_tokens: int | None = None
    max_turns: int = 4

    def __post_init__(self) -> None:
        if not isinstance(self.instruction, str):
            raise wrong_type("instruction", "text", self.instruction)
        if not isinstance(self.tools, list | tuple):
            raise UsageError("A role's tools must be a list.")
        check_policy_name(self.policy)
        speakers = [self.policy != POLICY, self.model is not None, self.script is not None]
        if speakers.count(True) > 1:
            raise UsageError("A role has only one of a policy, a model and a script.")
        if self.script is not None:
            expect_function("script", self.script, ("messages",))
        if self.max_tokens is not None:
            whole_number(self.max_tokens, "max_tokens", low=1)
        whole_number(self.max_turns, "max_turns", low=0)

    @functools.cached_property
    def _tools(self) -> list[Tool]:
        return [as_tool(function) for function in self.tools]


def check_policy_name(name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch("[a-z0-9_]+", name):
        raise UsageError(f"A policy cannot be called {name!r}: use a-z, 0-9 and _.")


def as_roles(given: Any) -> dict[str, Role]:
    """From a dictionary or its JSON, in which a role may be a dictionary of its arguments."""
    roles = {}
    for name, role in json_object(given, "roles").items():
        if isinstance(role, Mapping):
            known = [field.name for field in dataclasses.fields(Role)]
            refuse_unknown(role, known, f"The role {name!r}")
            arguments: dict[str, Any] = {**role, "script": load(role.get("script"), "script")}
            role = Role(**arguments)
        roles[name] = role
    return roles


def check_roles(roles: Any, *, may_have_tools: bool) -> None:
    if not isinstance(roles, Mapping):
        raise wrong_type("roles", "a dictionary with a Role for each name", roles)
    for name, role in roles.items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise UsageError(f"A role cannot be called {name!r}.")
        if not isinstance(role, Role):
            raise wrong_type("roles", "a dictionary with a Role for each name", role)
        if role._tools and not may_have_tools:
            raise UsageError(f"An agent runs its own tools. Remove those of the role {name!r}.")
    trained = {POLICY, *(role.policy for role in roles.values())}
    for name, role in roles.items():
        is_taken = name in trained and role.model is not None
        if is_taken or (name == POLICY and role.policy != POLICY):
            raise UsageError(f"{name!r} is the name of a trained policy. Rename that role.")
