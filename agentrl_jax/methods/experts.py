"""Advisers, judges and writers that a method asks in text."""

import functools
import os
import threading
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from agentrl_jax.base.arguments import expect_function, whole_number, wrong_type
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import load
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment
from agentrl_jax.models.model import Model
from agentrl_jax.parallel import hosts
from agentrl_jax.rollout.engine import step_key
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.sampler import Sampler
from agentrl_jax.tools.endpoint import Endpoint
from agentrl_jax.tools.executor import Executor, Job, Outcome
from agentrl_jax.tools.patience import retried
from agentrl_jax.tools.waiting import resolve

KEY_VARIABLE = "EXPERT_API_KEY"
Messages = list[dict[str, Any]]
_WORKERS = 32


class Expert:
    """Replies to messages with text, whoever is behind it.

    `expert(messages)` raises a `RuntimeError` if there is no reply. It may be called from a tool,
    and serves as a `Role`'s script or as a reply of a `Start`. Text stands for one user message.

    Args:
      source: a function from the messages to text, which may be async, or its name as
        "file.py:function". Or the base URL of an OpenAI-compatible server, whose key is
        `$EXPERT_API_KEY`. Or a model from `load_model`, which samples here, on one host only.
      model: as the server names it.
      max_tokens: the most in a reply of a server or a model.
      timeout: in seconds, for a function's reply or each request to a server.

    Attributes:
      calls, failures: how many replies this process has asked for, and how many did not come.
    """

    def __init__(
        self, source: Any, *, model: str | None = None, max_tokens: int = 256, timeout: float = 60.0
    ):
        self.calls = self.failures = 0
        self._timeout = timeout
        self._counting = threading.Lock()
        max_tokens = whole_number(max_tokens, "max_tokens", low=1)
        if isinstance(source, Model):
            self._answer = _Sampled(source, max_tokens)
            return
        if isinstance(source, str) and "://" in source:
            source = _served(source, model, max_tokens, timeout)
        function = load(source, "expert")
        if not callable(function):
            raise wrong_type("expert", "a function, a URL, or what load_model returns", source)
        expect_function("expert", function, ("messages",))
        self._answer = functools.partial(self._run, function)  # type: ignore[assignment]

    def __call__(self, messages: Sequence[Mapping[str, Any]] | str) -> str:
        (outcome,) = self._counted([messages])
        if outcome.error:
            raise RuntimeError(f"The expert gave no reply: {outcome.error}")
        return outcome.value

    def ask_all(self, conversations: Sequence[Any]) -> list[str | None]:
        """The replies to several conversations, which are asked at once. None marks a failure.

        It is for stages. All hosts must call it: each asks for its share, and all get all replies.
        """
        share = hosts.own_share(len(conversations))
        outcomes = self._counted([conversations[i] for i in share])
        replies: dict[int, str | None] = {}
        for of_host in hosts.exchange({i: x.value for i, x in zip(share, outcomes, strict=True)}):
            replies |= of_host
        return [replies[i] for i in range(len(conversations))]

    def _counted(self, conversations: Sequence[Any]) -> list[Outcome]:
        outcomes = self._answer([_as_messages(x) for x in conversations]) if conversations else []
        with self._counting:
            self.calls += len(outcomes)
            self.failures += len([outcome for outcome in outcomes if outcome.error])
        return outcomes

    def _run(self, function: Any, conversations: Sequence[Messages]) -> list[Outcome]:
        def reply_to(messages: Messages) -> str:
            reply = resolve(function(messages))
            if not isinstance(reply, str):
                raise TypeError(f"it must return text, not {reply!r:.60}")
            return reply

        jobs = [Job("The expert", functools.partial(reply_to, x)) for x in conversations]
        with Executor(workers=_WORKERS, timeout=self._timeout) as executor:
            executor.submit(None, jobs)
            ((_, outcomes),) = executor.collect(wait=True)
        return outcomes


class _Sampled:
    """A frozen model. What it samples depends only on the conversations that it is given."""

    def __init__(self, model: Model, max_tokens: int):
        if jax.process_count() > 1:
            raise UsageError("With several hosts, serve the expert's model, and pass its URL.")
        env = Environment(system_prompt="", answer_format="plain")
        limits = {"max_turns": 0, "max_response_tokens": max_tokens}
        limits["max_prompt_tokens"] = max(model.config.context - max_tokens, 1)
        self._sampler = Sampler(model, env, Growth(), limits=limits, deterministic=True)
        self._weights = model.weights()
        self._sampling = threading.Lock()

    def __call__(self, conversations: Sequence[Messages]) -> list[Outcome]:
        tasks = []
        for number, messages in enumerate(conversations):
            *history, last = _in_plain_roles(messages)
            tasks.append(Task(last["content"], source=str(number), history=tuple(history)))
        key = step_key(zlib.crc32(ascii(conversations).encode()), 0)
        with self._sampling:
            batch = self._sampler.grow(self._weights, tasks, key)
        outcomes = [Outcome(error="its prompt is too long")] * len(tasks)
        for rollout in batch:
            (episode,) = rollout.episodes.values()
            outcomes[int(rollout.task.source)] = Outcome("".join(episode.texts("assistant")))
        return outcomes


def _served(url: str, model: str | None, max_tokens: int, timeout: float) -> Any:
    key = os.environ.get(KEY_VARIABLE)
    endpoint = Endpoint(url, "/chat/completions", "expert", key=key, timeout=timeout)
    settings = {"max_tokens": max_tokens} | ({"model": model} if model else {})

    def text_of(reply: Any) -> str:
        return reply["choices"][0]["message"]["content"]

    async def ask(messages: Messages) -> str:
        body = settings | {"messages": _in_plain_roles(messages)}
        return await retried(lambda: endpoint.post(body, text_of))

    return ask


def _as_messages(given: Any) -> Messages:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    is_list = isinstance(given, list | tuple) and given
    if not is_list or not all(isinstance(x, Mapping) and "role" in x for x in given):
        raise wrong_type("messages", "text, or dictionaries with a role and a content", given)
    return [dict(message) for message in given]


def _in_plain_roles(messages: Messages) -> Messages:
    """A tool's result becomes a user's message, since the expert has not been told of tools."""
    return [
        {"role": "user" if x["role"] == "tool" else x["role"], "content": x.get("content") or ""}
        for x in messages
    ]
