"""The rules of an episode: what follows a sampled segment, and when the episode ends.

A `PathState` is immutable, so a branch forks one by keeping it. The rules never run a tool. They
hand out jobs, and take the outcomes back.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from agentrl_jax.agents.dialogue import Dialogue, opening
from agentrl_jax.agents.notes import Notes, notes_on
from agentrl_jax.agents.observations import LONGEST_TOKEN, fit
from agentrl_jax.agents.path_state import PathState, Transition
from agentrl_jax.base.errors import blamed
from agentrl_jax.base.options import Options, option
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs import scoring
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.episode import End, Episode
from agentrl_jax.envs.memory import from_memory
from agentrl_jax.envs.reward import Score
from agentrl_jax.envs.worlds import ACTION
from agentrl_jax.text.chat import Chat
from agentrl_jax.text.protocols import ToolCall
from agentrl_jax.text.stops import stop_table
from agentrl_jax.tools.executor import Job, Outcome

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
_ROOM_TO_ANSWER = 100  # Tokens left free when an observation is cut to fit the context.


@dataclasses.dataclass(frozen=True)
class Limits(Options):
    max_prompt_tokens: int = option(2000, "Longer prompts are counted and left out.", low=1)
    max_response_tokens: int = option(6192, "Per path, observations included.", low=1)
    max_turns: int = option(6, "Turns per path that may call tools; the answer follows.", low=0)
    max_turn_tokens: int | None = option(None, "Sampled tokens per turn. Unset: no limit.", low=1)
    max_observation_tokens: int = option(1024, "Longer observations are cut.", low=16)


class Rules:
    """An environment, played in a model's tokens under limits.

    Attributes:
      cut_after: if set, a path is cut after so many turns with calls.
    """

    cut_after: int | None = None

    def __init__(self, env: Environment, chat: Chat, limits: Limits, model_context: int):
        self.env, self.chat, self.dialogue = env, chat, Dialogue(env, chat)
        self.set_limits(limits, model_context)
        if env.context:  # Each rebuilt prompt counts as response, so a path can outgrow the model.
            self.longest_response = limits.max_response_tokens

    def set_limits(self, limits: Limits, model_context: int) -> None:
        self.limits = limits
        self.context = min(limits.max_prompt_tokens + limits.max_response_tokens, model_context)
        self.longest_prompt = min(limits.max_prompt_tokens, self.context - 1)
        self.longest_response = min(limits.max_response_tokens, self.context)
        self.depth = limits.max_turns + 1

    def capped(self, *, max_turns: int | None = None, cut_after: int | None = None) -> "Rules":
        """The same rules with fewer turns. Sizes stay, so that the compiled programs serve."""
        rules = copy.copy(self)
        rules.limits = dataclasses.replace(
            self.limits, max_turns=max_turns or self.limits.max_turns
        )
        rules.cut_after = cut_after or self.cut_after
        return rules

    def notes(self, before: PathState, after: PathState) -> Notes:
        return notes_on(self.env, before, after)

    def retry(self, state: PathState) -> Transition | None:
        """The environment's feedback on an ended episode, and a new attempt, if there is room."""
        assert self.env.feedback
        with blamed("The environment's feedback"):
            text = self.env.feedback(state.task, state.episode)
            tokens = self.chat.follow_up([{"role": "user", "content": text}], closed=state.closed)
        told = state.longer(len(tokens), "user", text).recorded(end=None, answer=None, calls=0)
        told = dataclasses.replace(told, turn_tokens=0, response="")
        return Transition(told, tokens, True) if self.budget(told) > 0 else None

    def stop_table(self, vocab_size: int) -> np.ndarray:
        """The automaton that ends a segment; see `text.stops`."""
        stops = self.dialogue.protocol.stop_strings
        return stop_table(self.chat.tokenizer.token_texts(), stops, self.chat.eos_ids, vocab_size)

    def start(self, task: Task, hint: str = "") -> tuple[PathState, list[int]]:
        """The state before the first turn, and the prompt."""
        world = self.dialogue.worlds.start(task) if self.dialogue.worlds else None
        messages = self.dialogue.messages(
            opening(hint, task.question, world.opening if world else "")
        )
        prompt = self.dialogue.protocol.prompt(messages)
        return PathState(task, len(prompt), Episode(messages=messages), world=world), prompt

    def prompt(self, task: Task, hint: str = "") -> list[int]:
        """The tokens with which the task's episodes start, with `hint` before the question."""
        return self.start(task, hint)[1]

    def fits(self, task: Task) -> bool:
        """Whether the task's prompt is within the limit."""
        could_fit = len(task.question) <= self.longest_prompt * LONGEST_TOKEN
        return could_fit and len(self.start(task)[1]) <= self.longest_prompt

    def budget(self, state: PathState) -> int:
        """How many tokens the next segment may have."""
        return min(self._room(state).values())

    def after_segment(self, state: PathState, tokens: Sequence[int], stopped: bool) -> Transition:
        """Takes in sampled tokens, which ended at a stop or, if not `stopped`, at the budget."""
        text, protocol = self.chat.tokenizer.decode(tokens), self.dialogue.protocol
        state = dataclasses.replace(
            state.longer(len(tokens), "assistant", text),
            turn_tokens=state.turn_tokens + len(tokens),
            response=state.response + text,
            closed=tokens[-1] in self.chat.eos_ids,
        )
        if not stopped:
            return Transition(self._out_of_room(state))
        spelled = self.chat.tokenizer.decode(tokens, special=True)
        if not (calls := protocol.parse(spelled, closed=state.closed)):
            return Transition(self._ended(state, End.FINISHED))
        if state.episode.calls >= self.limits.max_turns:
            notice = protocol.notice(LIMIT_NOTICE, closed=state.closed)
            told = state.longer(len(notice), "user", LIMIT_NOTICE)
            if self.budget(told) < 1:
                return Transition(self._out_of_room(told), events=["calls_past_limit"])
            return Transition(told, notice, events=["calls_past_limit"])
        requests = tuple(map(self._checked, calls))
        return self.after_calls(dataclasses.replace(state, requests=requests, results=()), [])

    def after_calls(self, state: PathState, outcomes: Sequence[Outcome]) -> Transition:
        """Takes in the outcomes of a transition's jobs, and hands out the turn's next ones."""
        events = ["tool_calls"] * len(outcomes)
        events += ["reused_calls" for outcome in outcomes if outcome.reused]
        events += ["tool_failures" for outcome in outcomes if outcome.error]
        events += ["tool_timeouts" for outcome in outcomes if outcome.timed_out]
        answers = list(outcomes)
        for call in state.requests[len(state.results) :]:
            if not (call.error or answers):
                return Transition(state, jobs=self._next_jobs(state), events=events)
            events += ["invalid_calls"] * bool(call.error)
            result = Outcome(error=call.error) if call.error else answers.pop(0)
            is_action = self._is_action(call) and not call.error
            # A late side effect may still take place, so nothing can safely follow it.
            is_final = is_action or (
                result.timed_out and self.dialogue.tools[call.name].side_effects
            )
            if result.error and (is_final or not self.dialogue.protocol.shows_errors):
                end = End.INVALID_CALL if call.error else End.TOOL_FAILURE
                return Transition(self._ended(state, end), events=events)
            if is_action:
                step, paid = result.value.last, state.turn_reward + result.value.last.reward
                state = dataclasses.replace(state, world=result.value, turn_reward=float(paid))
                result = Outcome(step.observation)
            state = dataclasses.replace(state, results=(*state.results, result))
            if is_action and step.done:
                break
        observed = self._observe(state)
        return observed._replace(events=[*events, *observed.events])

    def scorer(self, state: PathState, *, training: bool) -> Job:
        """The job that gives an ended episode its `Score`."""
        env, task, episode, worlds = self.env, state.task, state.episode, self.dialogue.worlds

        def score() -> Score:
            if worlds and state.world:
                worlds.leave(state.world)
            if episode.end == End.CUT:
                return Score(math.nan, math.nan, math.nan)
            if state.world:
                own = scoring.score_world(env, episode, state.world.last, self.limits.max_turns)
            else:
                strict = training and self.dialogue.format == "paper"
                own = scoring.score_answer(env, task, episode, state.response, check_format=strict)
            return scoring.with_reward(own, env, task, episode)

        return Job("The scorer", score)

    def _is_action(self, call: ToolCall) -> bool:
        return bool(self.dialogue.worlds) and call.name == ACTION

    def _checked(self, call: ToolCall) -> ToolCall:
        """The call with its arguments converted, or with the reason why it cannot be made."""
        try:
            if call.error:
                return call
            if self._is_action(call):
                if call.arguments.keys() != {ACTION}:
                    raise ValueError(f'its one argument is "{ACTION}"')
                return call
            if not (tool := self.dialogue.tools.get(call.name)):
                names = ", ".join(schema.name for schema in self.dialogue.schemas)
                raise ValueError(f"there is no such tool; use {names or 'none'}")
            return ToolCall(call.name, tool.check(call.arguments))
        except (ValueError, RecursionError) as error:
            return dataclasses.replace(call, error=str(error)[:200])

    def _next_jobs(self, state: PathState) -> list[Job]:
        """Calls run together, but one that changes something runs alone and in its place."""
        calls = [call for call in state.requests[len(state.results) :] if not call.error]
        tools, worlds = self.dialogue.tools, self.dialogue.worlds
        if worlds and state.world and self._is_action(calls[0]):
            move = state.task, state.world, str(calls[0].arguments[ACTION])
            return [Job("The world", functools.partial(worlds.advance, *move))]

        def only_reads(call: ToolCall) -> bool:
            return call.name in tools and not tools[call.name].side_effects

        return [
            Job(
                f"Tool {call.name}",
                functools.partial(tools[call.name].run, state.task, call.arguments),
                repr(call) if tools[call.name].cache else None,
            )
            for call in list(itertools.takewhile(only_reads, calls)) or calls[:1]
        ]

    def _observe(self, state: PathState) -> Transition:
        """Ends a turn whose calls are all answered."""
        whole = [f"Error: {r.error}" if r.error else r.value for r in state.results]
        protocol, (calls, rewards) = self.dialogue.protocol, _after_turn(state)
        frame = functools.partial(protocol.results, closed=state.closed)
        tokens, texts = fit(frame, whole, self.limits.max_observation_tokens)
        state = dataclasses.replace(state, response=state.response + protocol.empty_result)
        done = dataclasses.replace(state, turn_reward=0.0).recorded(turn_rewards=rewards)
        if state.world and (state.world.last.done or calls == self.limits.max_turns):
            end = End.FINISHED if state.world.last.done else End.OUT_OF_TURNS
            return Transition(
                self._ended(done.longer(0, "tool", *texts).recorded(calls=calls), end)
            )
        context: list[int] = []
        if self.env.context:
            seen = done.longer(0, "tool", *texts).recorded(calls=calls)
            tokens, context = [], self._rebuilt(seen)
            after = dataclasses.replace(seen, context_tokens=0).longer(len(context))
        else:
            if len(tokens) > (room := self._room(state)[End.CONTEXT_FULL]):
                tokens, texts = fit(frame, whole, room - _ROOM_TO_ANSWER)
            if not tokens:
                return Transition(self._ended(done, End.CONTEXT_FULL))
            after = done.longer(len(tokens), "tool", *texts).recorded(calls=calls)
        after = dataclasses.replace(after, turn_tokens=0)
        if self.budget(after) < 1:  # The new turn is a leaf, and nothing would read the tokens.
            after, tokens, context = self._out_of_room(after), [], []
        events = ["observations_cut"] * (texts != whole)
        return Transition(after, tokens, True, events=events, context=context)

    def _rebuilt(self, state: PathState) -> list[int]:
        assert self.env.context
        task = state.task
        if state.world and self.env.context is from_memory:
            task = dataclasses.replace(task, question=opening(task.question, state.world.opening))
        with blamed("The environment's context"):
            if not isinstance(text := self.env.context(task, state.episode), str):
                raise TypeError(f"it must return text, not {text!r:.80}")
        return self.dialogue.protocol.prompt(self.dialogue.messages(text))

    def _room(self, state: PathState) -> dict[End, int]:
        room = {
            End.RESPONSE_LIMIT: self.limits.max_response_tokens - state.episode.response_tokens,
            End.CONTEXT_FULL: self.context - state.context_tokens,
        }
        if self.limits.max_turn_tokens:
            room[End.TURN_LIMIT] = self.limits.max_turn_tokens - state.turn_tokens
        return room

    def _out_of_room(self, state: PathState) -> PathState:
        room = self._room(state)
        return self._ended(state, min(room, key=room.__getitem__))

    def _ended(self, state: PathState, end: End) -> PathState:
        last_turn = state.episode.texts("assistant")[-1]
        unmarked = self.dialogue.format == "plain" and end != End.FINISHED  # Cut off, or a call.
        answer = None if unmarked else self.dialogue.read_answer(state.response, last_turn)
        return state.recorded(end=end, answer=answer)


def _after_turn(state: PathState) -> tuple[int, tuple[float, ...]]:
    return state.episode.calls + 1, (*state.episode.turn_rewards, state.turn_reward)
