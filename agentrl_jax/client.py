"""Runs an exported agent's tool loop against an OpenAI-compatible server. It imports no JAX."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl_jax.agents import agent_file
from agentrl_jax.agents.program import OVERLONG
from agentrl_jax.agents.rules import Limits, Rules
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.paths import expanded
from agentrl_jax.envs import Environment, Episode, Task
from agentrl_jax.serving.completions import Completions
from agentrl_jax.serving.loop import play
from agentrl_jax.text.chat import Chat
from agentrl_jax.text.protocols import ToolSchema
from agentrl_jax.tools.tool import Tool, as_tool

__all__ = ["Agent"]


class Agent:
    """Its prompts are those of training. It may be used from several threads.

    Args:
      folder: an export. Only its `agent.json` and its tokenizer's files are read.
      url: the server's base, such as http://127.0.0.1:8000/v1. Its key is `$ENDPOINT_API_KEY`.
      tools: a function for each tool that the policy was trained with, under the same name.
      model: the server's name for the model, if it needs one.
      temperature: 0 is greedy.
      tool_timeout: in seconds.
    """

    def __init__(
        self,
        folder: str | os.PathLike,
        url: str,
        tools: Sequence[Callable[..., Any]] = (),
        *,
        model: str | None = None,
        temperature: float = 0.0,
        tool_timeout: float = 60.0,
    ):
        folder = expanded(folder)
        agent = agent_file.read(folder)
        if agent is None:
            raise UsageError(
                f"{folder} has no {agent_file.AGENT_FILE}. Export a run that has an environment."
            )
        if "tools" not in agent:
            raise UsageError(
                "This policy was trained with your own agent, a program or a mix, and has no one "
                "prompt. Point your own code at the server."
            )
        if agent["world"] or agent["rebuilds_context"]:
            raise UsageError(
                "This policy needs its environment. Use the command `agentrl chat`, "
                "with an `endpoint`."
            )
        env = Environment(
            tools=_as_trained(tools, agent["tools"]),
            system_prompt=agent["system_prompt"],
            instruction=agent["instruction"],
            protocol=agent["protocol"],
            answer_format=agent["answer_format"],
        )
        chat = Chat.load(folder).with_arguments(agent["chat_template_args"])
        self._rules = Rules(env, chat, Limits(**agent["limits"]), agent["context"])
        self._server = Completions(url, chat, model, temperature)
        self._tool_timeout = tool_timeout

    def ask(self, question: str | Task) -> Episode:
        """Plays one episode. Pass a `Task` if the tools read its columns.

        If a tool is late, or raises anything but a `ToolError`, its `end` is "tool_failure".
        """
        task = Task(question) if isinstance(question, str) else question
        finish = play(self._rules, self._server, task, self._tool_timeout).finish
        if finish.reason == OVERLONG:
            raise UsageError(f"The prompt is over {self._rules.longest_prompt} tokens.")
        return finish.episode


def _as_trained(
    functions: Sequence[Callable[..., Any]], described: Sequence[Mapping[str, Any]]
) -> list[Tool]:
    """The functions as tools, in the order and with the schemas that the policy knows."""
    given = {}
    for function in functions:
        tool = as_tool(function)
        given[tool.schema.name] = tool
    known = {entry["name"] for entry in described}
    if given.keys() != known:
        raise UsageError(f"The policy knows the tools {sorted(known)}, not {sorted(given)}.")
    tools = []
    for entry in described:
        tool = given[entry["name"]]
        schema = ToolSchema(**{field: entry[field] for field in ToolSchema._fields})
        side_effects = entry["side_effects"] or tool.side_effects
        tools.append(dataclasses.replace(tool, schema=schema, side_effects=side_effects))
    return tools
