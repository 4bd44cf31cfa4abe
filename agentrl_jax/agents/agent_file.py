"""`agent.json`: the prompt, tools and protocol that a policy was trained on."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentrl_jax.agents.hosted.program import Hosted
from agentrl_jax.agents.playing import EnvProgram
from agentrl_jax.agents.rules import LIMIT_NOTICE, Rules
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import json_object
from agentrl_jax.envs.roles import Role
from agentrl_jax.text.protocols import ToolSchema

AGENT_FILE = "agent.json"
FORMAT_VERSION = 1


def describe(program: EnvProgram, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The file's content. `settings` are those that make the environment on another machine."""
    template_args = json_object(settings.get("chat_template_args"), "chat_template_args")
    return {
        "format_version": FORMAT_VERSION,
        **_describe_program(program),
        "chat_template_args": template_args,
        "flags": {name: value for name, value in settings.items() if value is not None},
    }


def is_for_an_endpoint(agent: Mapping[str, Any] | None) -> bool:
    """Whether the policy was trained on the requests of a user's own code."""
    if agent is None:
        return False
    return "roles" in agent or any(map(is_for_an_endpoint, agent.get("parts", {}).values()))


def _describe_program(program: EnvProgram) -> dict[str, Any]:
    sizes = {"limits": dataclasses.asdict(program.limits), "context": program.context}
    if isinstance(program, Rules):
        return _describe_rules(program) | sizes
    if isinstance(program, Hosted):
        roles = {name: _describe_role(role) for name, role in program.env.roles.items()}
        return {"roles": roles} | sizes
    return {"parts": {name: _describe_program(part) for name, part in program.parts.items()}}


def _describe_role(role: Role) -> dict[str, Any]:
    is_trained = role.model is None and role.script is None
    return {"instruction": role.instruction, "policy": role.policy if is_trained else None}


def _describe_rules(rules: Rules) -> dict[str, Any]:
    env = rules.env
    dialogue = rules.dialogue
    stop_strings = dialogue.protocol.stop_strings
    result_example = dialogue.protocol.results(["RESULT"], closed=not stop_strings)
    return {
        "system_prompt": dialogue.system_prompt,
        "instruction": env.instruction,
        "protocol": env.protocol,
        "answer_format": dialogue.format,
        "tools": [_describe_tool(rules, schema) for schema in dialogue.schemas],
        "stop_strings": list(stop_strings),
        "stop_token_ids": list(rules.chat.eos_ids),
        "result_example": rules.chat.tokenizer.decode(result_example, special=True),
        "limit_notice": LIMIT_NOTICE,
        "world": env.world is not None,
        "rebuilds_context": env.context is not None,
    }


def read(folder: Path) -> dict[str, Any] | None:
    """The content of the folder's file, if it has one."""
    path = folder / AGENT_FILE
    if not path.exists():
        return None
    try:
        agent = json.loads(path.read_bytes())
        if agent["format_version"] > FORMAT_VERSION:
            raise ValueError("it has a newer format; upgrade agentrl_jax")
        if not isinstance(agent["flags"], dict):
            raise ValueError("its flags are no object")
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
    return agent


def _describe_tool(rules: Rules, schema: ToolSchema) -> dict[str, Any]:
    if schema.name in rules.dialogue.tools:
        side_effects = rules.dialogue.tools[schema.name].side_effects
    else:  # It is the world's action.
        side_effects = rules.env.fork is None
    return {**schema._asdict(), "side_effects": side_effects}
