"""`agent.json`: the prompt, tools and protocol that a policy was trained on."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentrl_jax.agents.rules import LIMIT_NOTICE, Rules
from agentrl_jax.base.errors import UsageError

AGENT_FILE = "agent.json"
FORMAT_VERSION = 1


def describe(rules: Rules, flags: Mapping[str, Any]) -> dict[str, Any]:
    """`flags` are those that make the environment again on another machine."""
    env, dialogue = rules.env, rules.dialogue
    example = dialogue.protocol.results(["RESULT"], closed=not dialogue.protocol.stop_strings)
    side_effects = {name: tool.side_effects for name, tool in dialogue.tools.items()}
    return {
        "format_version": FORMAT_VERSION,
        "system_prompt": dialogue.system_prompt,
        "instruction": env.instruction,
        "protocol": env.protocol,
        "answer_format": dialogue.format,
        "chat_template_args": json.loads(flags.get("chat_template_args") or "{}"),
        "tools": [
            {**schema._asdict(), "side_effects": side_effects.get(schema.name, not env.fork)}
            for schema in dialogue.schemas
        ],
        "stop_strings": list(dialogue.protocol.stop_strings),
        "stop_token_ids": list(rules.chat.eos_ids),
        "result_example": rules.chat.tokenizer.decode(example, special=True),
        "limit_notice": LIMIT_NOTICE,
        "world": bool(env.world),
        "rebuilds_context": bool(env.context),
        "limits": dataclasses.asdict(rules.limits),
        "context": rules.context,
        "flags": {name: value for name, value in flags.items() if value is not None},
    }


def read(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / AGENT_FILE).exists():
        return None
    try:
        agent = json.loads(path.read_bytes())
        if agent["format_version"] > FORMAT_VERSION:
            raise ValueError("it has a newer format; upgrade agentrl_jax")
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
    return agent
