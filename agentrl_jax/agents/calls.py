"""A turn's tool calls and actions: checking them, making jobs of them, and taking their results."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from agentrl_jax.agents.dialogue import Dialogue
from agentrl_jax.agents.path_state import PathState
from agentrl_jax.base.errors import ToolError
from agentrl_jax.envs.episode import End
from agentrl_jax.envs.worlds import Snapshot
from agentrl_jax.text.protocols import ToolCall
from agentrl_jax.tools.executor import Job, Outcome
from agentrl_jax.tools.tool import Kept

_LONGEST_ERROR = 200  # In characters.


class Progress(NamedTuple):
    """How far a turn's calls have come. With neither `jobs` nor an `end`, they are all answered."""

    state: PathState
    events: list[str]
    jobs: Sequence[Job] = ()
    end: End | None = None


def checked(dialogue: Dialogue, call: ToolCall) -> ToolCall:
    """The call with its arguments converted, or with the reason why it cannot be made."""
    if call.error:
        return call
    known = dialogue.tools | dialogue.actions
    if call.name not in known:
        return _refused(call, f"there is no such tool; use {', '.join(known) or 'none'}")
    try:
        return ToolCall(call.name, known[call.name].check(call.arguments))
    except (ValueError, RecursionError) as error:
        return _refused(call, str(error))


def take_outcomes(dialogue: Dialogue, state: PathState, outcomes: Sequence[Outcome]) -> Progress:
    """Answers the state's calls in order, as far as `outcomes` and their own errors allow."""
    events = _events_of(outcomes)
    remaining = list(outcomes)
    for call in state.unanswered:
        if call.error:
            events.append("invalid_calls")
            if not dialogue.protocol.shows_errors:
                return Progress(state, events, end=End.INVALID_CALL)
            state = _with_result(state, Outcome(error=call.error))
            continue
        if not remaining:
            return Progress(state, events, jobs=_next_jobs(dialogue, state))
        outcome = remaining.pop(0)
        if outcome.error:
            failure = f"{_job_name(dialogue, call)} failed: {outcome.error}"
            state = dataclasses.replace(state, failure=failure)
            return Progress(state, events, end=End.TOOL_FAILURE)
        if isinstance(outcome.value, Kept):
            state = state.with_episode(state=outcome.value.state)
            outcome = outcome._replace(value=outcome.value.result)
        if _is_action(dialogue, call):
            world: Snapshot = outcome.value
            state = _after_action(state, world)
            if world.last.done:
                break
        elif isinstance(outcome.value, ToolError):
            events.append("tool_errors")
            state = _with_result(state, Outcome(error=outcome.value.reason))
        else:
            state = _with_result(state, outcome)
    return Progress(state, events)


def _is_action(dialogue: Dialogue, call: ToolCall) -> bool:
    return call.name in dialogue.actions


def _refused(call: ToolCall, reason: str) -> ToolCall:
    return dataclasses.replace(call, error=reason[:_LONGEST_ERROR])


def _events_of(outcomes: Sequence[Outcome]) -> list[str]:
    events = []
    for outcome in outcomes:
        events.append("tool_calls")
        if outcome.reused:
            events.append("reused_calls")
        if outcome.error:
            events.append("tool_failures")
        if outcome.timed_out:
            events.append("tool_timeouts")
    return events


def _job_name(dialogue: Dialogue, call: ToolCall) -> str:
    return "The world" if _is_action(dialogue, call) else f"Tool {call.name}"


def _with_result(state: PathState, result: Outcome) -> PathState:
    return dataclasses.replace(state, results=(*state.results, result))


def _after_action(state: PathState, world: Snapshot) -> PathState:
    paid = float(state.turn_reward + world.last.reward)
    state = dataclasses.replace(state, world=world, turn_reward=paid)
    return _with_result(state, Outcome(world.last.observation))


def _next_jobs(dialogue: Dialogue, state: PathState) -> list[Job]:
    """Calls run together, but one that changes something runs alone and in its place."""
    calls = [call for call in state.unanswered if not call.error]
    first = calls[0]
    if _is_action(dialogue, first):
        assert dialogue.worlds and state.world
        advance = functools.partial(dialogue.worlds.advance, state.task, state.world, first)
        return [Job(_job_name(dialogue, first), advance)]
    if dialogue.tools[first.name].state_parameter:
        run_on = dialogue.tools[first.name].run_on
        keep = functools.partial(run_on, state.episode.state, state.task, first.arguments)
        return [Job(_job_name(dialogue, first), keep)]

    def only_reads(call: ToolCall) -> bool:
        tool = dialogue.tools.get(call.name)
        return tool is not None and not tool.side_effects and not tool.state_parameter

    together = list(itertools.takewhile(only_reads, calls)) or [first]
    jobs = []
    for call in together:
        tool = dialogue.tools[call.name]
        run = functools.partial(tool.run, state.task, call.arguments)
        jobs.append(Job(_job_name(dialogue, call), run, key=repr(call) if tool.cache else None))
    return jobs
