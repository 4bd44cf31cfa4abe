"""The rules of an episode: what follows a sampled segment, and when the episode ends.

An `Episode` is immutable, so a branch forks one by keeping it. The rules never run a tool. They
hand out jobs, and take the outcomes back.
"""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, Tool
from agentrl_jax.envs.executor import Job, Outcome
from agentrl_jax.options import Options, option
from agentrl_jax.text.chat import Chat
from agentrl_jax.text.protocols import ToolCall
from agentrl_jax.text.stops import stop_table

CUT_MARK = " [cut]"
LIMIT_NOTICE = "No tool calls are left. Give your final answer now."
# What a transition can report; each is a metric.
EVENTS = (
    "tool_calls",
    "reused_calls",
    "tool_failures",
    "tool_timeouts",
    "invalid_calls",
    "calls_past_limit",
    "observations_cut",
)
_ATTEMPTS = 4  # Of a tool that raises or returns nothing, all within one deadline.
_ROOM_TO_ANSWER = 100  # Tokens left free when an observation is cut to fit the context.
_LONGEST_TOKEN = 64  # In characters. Bounds the text that is tokenised only to be cut.


@dataclasses.dataclass(frozen=True)
class Limits(Options):
    max_prompt_tokens: int = option(2000, "Longer prompts are counted and left out.", low=1)
    max_response_tokens: int = option(6192, "Per path, observations included.", low=1)
    max_turns: int = option(6, "Turns per path that may call tools; the answer follows.", low=0)
    max_turn_tokens: int | None = option(None, "Sampled tokens per turn. Unset: no limit.", low=1)
    max_observation_tokens: int = option(1024, "Longer observations are cut.", low=16)


class End(enum.StrEnum):
    """Why an episode ended. Each is a metric."""

    FINISHED = enum.auto()
    TURN_LIMIT = enum.auto()
    RESPONSE_LIMIT = enum.auto()
    CONTEXT_FULL = enum.auto()
    INVALID_CALL = enum.auto()
    TOOL_FAILURE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Episode:
    """One path so far.

    Attributes:
      task: the question.
      prompt_tokens, response_tokens: the two parts of the context.
      turn_tokens: sampled in the current turn.
      calls: turns that have called tools.
      response: the policy's text, with empty observations, so that no page can earn a reward.
      closed: whether the last segment ended with an end token.
      call_errors: for each call being answered, why it is invalid, or None if a job is out.
      end: set once the episode is over.
    """

    task: Task
    prompt_tokens: int
    response_tokens: int = 0
    turn_tokens: int = 0
    calls: int = 0
    response: str = ""
    closed: bool = False
    call_errors: tuple[str | None, ...] = ()
    end: End | None = None


class Transition(NamedTuple):
    """What happens next.

    Attributes:
      episode: the new state.
      tokens: to append to the context, untrained.
      opens_turn: whether a new turn starts after `tokens`.
      jobs: to run, and to pass to `after_calls`, before anything else.
      events: names from `EVENTS`.
    """

    episode: Episode
    tokens: Sequence[int] = ()
    opens_turn: bool = False
    jobs: Sequence[Job] = ()
    events: Sequence[str] = ()


class Rules:
    """An environment, played in a model's tokens under limits."""

    def __init__(self, env: Environment, chat: Chat, limits: Limits, model_context: int):
        self.env, self.chat = env, chat
        self.set_limits(limits, model_context)

    def set_limits(self, limits: Limits, model_context: int) -> None:
        self.limits = limits
        self.context = min(limits.max_prompt_tokens + limits.max_response_tokens, model_context)
        self.longest_prompt = min(limits.max_prompt_tokens, self.context - 1)
        self.longest_response = min(limits.max_response_tokens, self.context)
        self.depth = limits.max_turns + 1

    def stop_table(self, vocab_size: int) -> np.ndarray:
        """The automaton that ends a segment; see `text.stops`."""
        stops = self.env.protocol.stop_strings
        return stop_table(self.chat.tokenizer.token_texts(), stops, self.chat.eos_ids, vocab_size)

    def start(self, task: Task) -> tuple[Episode, list[int]]:
        """The episode before its first turn, and the prompt."""
        prompt = self.chat.prompt(self.env.messages(task))
        return Episode(task, len(prompt)), prompt

    def fits(self, task: Task) -> bool:
        """Whether the task's prompt is within the limit."""
        return self.start(task)[0].prompt_tokens <= self.longest_prompt

    def budget(self, episode: Episode) -> int:
        """How many tokens the next segment may have."""
        return min(self._room(episode).values())

    def after_segment(self, episode: Episode, tokens: Sequence[int], stopped: bool) -> Transition:
        """Takes in sampled tokens, which ended at a stop or, if not `stopped`, at the budget."""
        text, protocol = self.chat.tokenizer.decode(tokens), self.env.protocol
        episode = dataclasses.replace(
            episode,
            response_tokens=episode.response_tokens + len(tokens),
            turn_tokens=episode.turn_tokens + len(tokens),
            response=episode.response + text,
            closed=tokens[-1] in self.chat.eos_ids,
        )
        if not stopped:
            return Transition(self._out_of_room(episode))
        calls = protocol.parse(
            self.chat.tokenizer.decode(tokens, special=True), closed=episode.closed
        )
        if not calls:
            return Transition(_ended(episode, End.FINISHED))
        if episode.calls >= self.limits.max_turns:
            notice = protocol.notice(self.chat, LIMIT_NOTICE, closed=episode.closed)
            told = dataclasses.replace(
                episode, response_tokens=episode.response_tokens + len(notice)
            )
            if self.budget(told) < 1:
                return Transition(self._out_of_room(told), events=["calls_past_limit"])
            return Transition(told, notice, events=["calls_past_limit"])
        tools = self.env.tools(episode.task)
        errors = tuple(call.error or _mismatch(call, tools) for call in calls)
        episode = dataclasses.replace(episode, call_errors=errors)
        jobs = [
            _job(tools[call.name], call)
            for call, error in zip(calls, errors, strict=True)
            if not error
        ]
        return Transition(episode, jobs=jobs) if jobs else self.after_calls(episode, [])

    def after_calls(self, episode: Episode, outcomes: Sequence[Outcome]) -> Transition:
        """Takes in the outcomes of a transition's jobs."""
        answers = iter(outcomes)
        results = [
            Outcome(error=error) if error else next(answers) for error in episode.call_errors
        ]
        events = ["invalid_calls"] * (len(results) - len(outcomes)) + ["tool_calls"] * len(outcomes)
        events += ["reused_calls" for outcome in outcomes if outcome.reused]
        events += ["tool_failures" for outcome in outcomes if outcome.error]
        events += ["tool_timeouts" for outcome in outcomes if outcome.timed_out]
        protocol = self.env.protocol
        if not protocol.shows_errors and any(result.error for result in results):
            end = End.INVALID_CALL if "invalid_calls" in events else End.TOOL_FAILURE
            return Transition(_ended(episode, end), events=events)

        texts = [f"Error: {result.error}" if result.error else result.value for result in results]
        frame = functools.partial(protocol.results, self.chat, closed=episode.closed)
        tokens, cut = _fit(frame, texts, self.limits.max_observation_tokens)
        room = self._room(episode)[End.CONTEXT_FULL]
        if len(tokens) > room:
            tokens, cut = _fit(frame, texts, room - _ROOM_TO_ANSWER)
        if not tokens:
            return Transition(_ended(episode, End.CONTEXT_FULL), events=events)
        episode = dataclasses.replace(
            episode,
            response_tokens=episode.response_tokens + len(tokens),
            turn_tokens=0,
            calls=episode.calls + 1,
            response=episode.response + protocol.empty_result,
        )
        if self.budget(episode) < 1:  # The new turn is a leaf, and nothing would read `tokens`.
            episode, tokens = self._out_of_room(episode), []
        return Transition(episode, tokens, True, events=events + ["observations_cut"] * cut)

    def scorer(self, episode: Episode, *, training: bool) -> Job:
        """The job that gives an ended episode its `Score`."""
        task, response = episode.task, episode.response
        return Job("The scorer", lambda: self.env.score(task, response, training=training))

    def _room(self, episode: Episode) -> dict[End, int]:
        room = {
            End.RESPONSE_LIMIT: self.limits.max_response_tokens - episode.response_tokens,
            End.CONTEXT_FULL: self.context - episode.prompt_tokens - episode.response_tokens,
        }
        if self.limits.max_turn_tokens:
            room[End.TURN_LIMIT] = self.limits.max_turn_tokens - episode.turn_tokens
        return room

    def _out_of_room(self, episode: Episode) -> Episode:
        room = self._room(episode)
        return _ended(episode, min(room, key=room.__getitem__))


def _ended(episode: Episode, end: End) -> Episode:
    return dataclasses.replace(episode, end=end)


def _mismatch(call: ToolCall, tools: Mapping[str, Tool]) -> str | None:
    """Why `call` fits none of `tools`, if it does not."""
    if call.name not in tools:
        return f"there is no such tool; use {', '.join(tools)}"
    try:
        inspect.signature(tools[call.name]).bind(**call.arguments)
    except TypeError as error:
        return str(error)[:200]
    return None


def _job(tool: Tool, call: ToolCall) -> Job:
    is_pure = getattr(tool, "pure", False)
    key = repr((call.name, sorted(call.arguments.items()))) if is_pure else None
    return Job(f"Tool {call.name}", functools.partial(_attempt, tool, call), key)


def _attempt(tool: Tool, call: ToolCall) -> str:
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            if (result := tool(**call.arguments)) is not None and str(result).strip():
                return str(result)
        except Exception:
            if not attempts_left:
                raise
    raise ValueError(f"it returned nothing {_ATTEMPTS} times")


def _fit(
    frame: Callable[[Sequence[str]], list[int]], texts: Sequence[str], limit: int
) -> tuple[list[int], bool]:
    """The framed texts in at most `limit` tokens (none if impossible), and whether any was cut."""

    def framed(size: int) -> list[int]:
        return frame([text if len(text) <= size else text[:size] + CUT_MARK for text in texts])

    longest = max(map(len, texts))
    too_many = min(longest, max(limit, 0) * _LONGEST_TOKEN)
    if len(tokens := framed(too_many)) <= limit:
        return tokens, too_many < longest
    fits, best = -1, []
    while too_many - fits > 1:
        size = (fits + too_many) // 2
        if len(tokens := framed(size)) <= limit:
            fits, best = size, tokens
        else:
            too_many = size
    return best, True
