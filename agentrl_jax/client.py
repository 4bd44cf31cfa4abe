"""Runs an exported agent's tool loop against an OpenAI-compatible server. It imports no JAX."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.agents import agent_file
from agentrl_jax.agents.rules import Limits, Rules
from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs import Environment, Episode, Task
from agentrl_jax.serving.completions import Completions
from agentrl_jax.serving.loop import play
from agentrl_jax.text.chat import Chat
from agentrl_jax.text.protocols import ToolSchema
from agentrl_jax.tools.tool import as_tool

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
        if not (agent := agent_file.read(folder := Path(folder).expanduser())):
            raise UsageError(
                f"{folder} has no {agent_file.AGENT_FILE}. Export a run with an --env."
            )
        if agent["world"] or agent["rebuilds_context"]:
            raise UsageError("This policy needs its environment. Use `agentrl chat --endpoint`.")
        given = {tool.schema.name: tool for tool in map(as_tool, tools)}
        if given.keys() != (wanted := {entry["name"] for entry in agent["tools"]}):
            raise UsageError(f"The policy knows the tools {sorted(wanted)}, not {sorted(given)}.")
        as_trained = [
            dataclasses.replace(
                given[entry["name"]],
                schema=ToolSchema(*(entry[name] for name in ToolSchema._fields)),
                side_effects=entry["side_effects"] or given[entry["name"]].side_effects,
            )
            for entry in agent["tools"]
        ]
        names = "system_prompt", "instruction", "protocol", "answer_format"
        env = Environment(tools=as_trained, **{name: agent[name] for name in names})
        chat = Chat.load(folder).with_arguments(agent["chat_template_args"])
        self._rules = Rules(env, chat, Limits(**agent["limits"]), agent["context"])
        self._sample, self._timeout = Completions(url, chat, model, temperature), tool_timeout

    def ask(self, question: str | Task) -> Episode:
        """Plays one episode. Pass a `Task` if the tools read its columns."""
        task = Task(question) if isinstance(question, str) else question
        if not self._rules.fits(task):
            raise UsageError(f"The prompt is over {self._rules.longest_prompt} tokens.")
        return play(self._rules, self._sample, task, self._timeout).state.episode
