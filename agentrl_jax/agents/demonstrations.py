"""Supervised examples in tokens: from an environment's script, or from a conversation."""

import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentrl_jax.agents.path_state import PathState
from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.errors import UsageError, blamed
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Move
from agentrl_jax.envs.episode import End
from agentrl_jax.text.chat import Chat, Message
from agentrl_jax.tools.executor import Outcome


class Span(NamedTuple):
    """If it is `fresh`, the tokens from here on see none before."""

    tokens: Sequence[int]
    trained: bool
    fresh: bool = False


def demonstrate(rules: Rules, task: Task, rng: random.Random) -> list[Span] | None:
    """The prompt and the spans after it, or None if the limits do not let the script finish."""
    assert rules.env.demonstrate
    if not rules.fits(task):
        return None
    with blamed(f"The demonstration for {task.question!r:.60}"):
        state, prompt = rules.start(task)
        spans, state = play(rules, state, rules.env.demonstrate(task, rng))
    if state.world and rules.dialogue.worlds:
        rules.dialogue.worlds.leave(state.world)
    if spans == []:
        raise UsageError(f"The demonstration for {task.question!r:.60} has no moves.")
    return spans and [Span(prompt, False), *spans]


def play(
    rules: Rules, state: PathState, moves: Iterable[Move]
) -> tuple[list[Span] | None, PathState]:
    """Plays moves by the rules, so that they look just like a rollout."""
    spans, dialogue = list[Span](), rules.dialogue
    for move in moves:
        tokens = rules.chat.tokenizer.encode(dialogue.write(move))
        if not (move.tool and dialogue.protocol.stop_strings):
            tokens.append(rules.chat.end_of_turn)
        if state.episode.end == End.FINISHED:
            break
        if state.episode.end or len(tokens) > rules.budget(state):
            return None, state
        step = rules.after_segment(state, tokens, stopped=True)
        while step.jobs:
            step = rules.after_calls(step.state, [Outcome(job.function()) for job in step.jobs])
        if "calls_past_limit" in step.events:
            return None, state
        if error := next((call.error for call in step.state.requests if call.error), None):
            raise UsageError(f"A demonstration's call of {move.tool} is invalid: {error}.")
        state = step.state
        spans += [Span(tokens, True), Span(step.context or step.tokens, False, bool(step.context))]
    return spans, state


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
