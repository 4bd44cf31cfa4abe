"""Supervised examples in tokens: from an environment's script, or from a conversation."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import Rules
from agentrl_jax.envs.executor import Outcome
from agentrl_jax.text.chat import Chat, Message


class Span(NamedTuple):
    tokens: Sequence[int]
    trained: bool


def demonstrate(rules: Rules, task: Task, rng: random.Random) -> list[Span] | None:
    """Plays the environment's script by the rules, so that it looks just like a rollout.

    Returns:
      The prompt and the spans after it, or None if the limits do not let the script finish.
    """
    episode, prompt = rules.start(task)
    if len(prompt) > rules.longest_prompt:
        return None
    spans, protocol = [Span(prompt, False)], rules.env.protocol
    for turn in rules.env.script(task, rng):
        tokens = rules.chat.tokenizer.encode(
            turn.text + (protocol.write(turn.call) if turn.call else "")
        )
        if not (turn.call and protocol.stop_strings):
            tokens.append(rules.chat.end_of_turn)
        if episode.end or len(tokens) > rules.budget(episode):
            return None
        step = rules.after_segment(episode, tokens, stopped=True)
        if step.jobs:
            step = rules.after_calls(step.episode, [Outcome(job.function()) for job in step.jobs])
        if "calls_past_limit" in step.events:
            return None
        episode = step.episode
        spans += [Span(tokens, True), Span(step.tokens, False)]
    return spans


def conversation_spans(chat: Chat, messages: Sequence[Message]) -> list[Span]:
    """Trains on the assistant's messages, each with its end token."""
    spans: list[Span] = []
    between: list[Message] = []
    for message in messages:
        if message["role"] != "assistant":
            between.append(message)
            continue
        context = chat.follow_up(between, closed=True) if spans else chat.prompt(between)
        reply = [*chat.tokenizer.encode(message["content"]), chat.end_of_turn]
        spans += [Span(context, False), Span(reply, True)]
        between = []
    return spans
