"""Supervised examples in tokens, from an environment's script."""

import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentrl_jax.agents.path_state import PathState
from agentrl_jax.agents.program import Finish, RunJobs, Sample, Sampled, Transition
from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.copies import detached
from agentrl_jax.base.errors import UsageError, blamed
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Move
from agentrl_jax.envs.episode import End
from agentrl_jax.tools.executor import Outcome


class Span(NamedTuple):
    """A stretch of an example. If it is `fresh`, the tokens from here on see none before."""

    tokens: Sequence[int]
    trained: bool
    fresh: bool = False


class Scripted(NamedTuple):
    """What some moves led to. There are no `spans` if the limits did not allow them all."""

    spans: list[Span] | None
    state: PathState


def demonstrate(program: Rules, task: Task, rng: random.Random) -> list[Span] | None:
    """The prompt and the spans after it, or None if the limits do not let the script finish."""
    assert program.env.demonstrate
    name = f"The demonstration for {task.question!r:.60}"
    with blamed(name):
        first = begin(program, task)
        if isinstance(first.request, Finish):
            return None
        spans, state = play(program, first.state, program.env.demonstrate(detached(task), rng))
    if program.dialogue.worlds and state.world:
        program.dialogue.worlds.leave(state.world)
    if spans is None:
        return None
    if not spans:
        raise UsageError(f"{name} has no moves.")
    return [Span(first.tokens, trained=False), *spans]


def begin(rules: Rules, task: Task) -> Transition:
    """Starts a task and resets its world, on this thread. The result's tokens are the prompt."""
    return _run_jobs(rules, rules.start(task))


def play(rules: Rules, state: PathState, moves: Iterable[Move]) -> Scripted:
    """Plays moves as if a policy had sampled them. Jobs run on this thread; nothing is scored."""
    spans = []
    for move in moves:
        tokens = rules.dialogue.tokens_of(move, state.lead)
        if state.episode.end == End.FINISHED:
            break
        if state.episode.end or len(tokens) > rules.budget(state):
            return Scripted(None, state)
        transition = _run_jobs(rules, rules.resume(state, Sampled(tokens, stopped=True)))
        if "calls_past_limit" in transition.events:
            return Scripted(None, state)
        state = transition.state
        for call in state.requests:
            if call.error:
                raise UsageError(f"A demonstration's call of {move.tool} is invalid: {call.error}.")
        spans.append(Span(tokens, trained=True))
        spans.append(_given_span(transition))
    return Scripted(spans, state)


def _run_jobs(rules: Rules, transition: Transition) -> Transition:
    while isinstance(transition.request, RunJobs) and not transition.state.episode.end:
        outcomes = []
        for job in transition.request.jobs:
            with blamed(job.name):
                outcomes.append(Outcome(job.function()))
        transition = rules.resume(transition.state, outcomes)
    return transition


def _given_span(transition: Transition) -> Span:
    """The observation that follows a move, or the rebuilt prompt that takes its place."""
    request = transition.request
    if isinstance(request, Sample) and request.context.turn is None:
        return Span(request.context.tokens, trained=False, fresh=True)
    return Span(transition.tokens, trained=False)
