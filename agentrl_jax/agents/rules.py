"""The program that plays an environment: what follows a sampled segment, and when a path ends."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from agentrl_jax.agents import calls
from agentrl_jax.agents.dialogue import Dialogue, opening
from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.notes import notes_on_prompt, notes_on_turn
from agentrl_jax.agents.observations import LONGEST_TOKEN, fit
from agentrl_jax.agents.path_state import PathState
from agentrl_jax.agents.program import (
    CONTINUE,
    EVALUATION,
    OVERLONG,
    POLICY,
    UNSCORED,
    Context,
    Finish,
    Mode,
    Notes,
    Program,
    Request,
    Result,
    RunJobs,
    Sample,
    Sampled,
    Stops,
    Transition,
)
from agentrl_jax.base.copies import detached
from agentrl_jax.base.errors import blamed
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs import scoring
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.episode import End, Episode
from agentrl_jax.envs.memory import from_memory
from agentrl_jax.envs.reward import Score
from agentrl_jax.text.chat import Chat, Message
from agentrl_jax.tools.executor import Job, Outcome
from agentrl_jax.tools.waiting import resolve

LIMIT_NOTICE = "No tool calls are left. Give your final answer now."
_SCORER = "The scorer"
_RESET = "The world's reset"
_ROOM_TO_ANSWER = 100  # Tokens left free when an observation is cut to fit the context.


class Rules(Program):
    """An environment, played in a model's tokens under limits. Its states are `PathState`s.

    An episode resets the world, if there is one. Then each turn samples a segment, runs the calls
    in it, and appends their results. Once the episode has an end, it is scored.
    """

    def __init__(self, env: Environment, chat: Chat, limits: Limits, model_context: int):
        self.env = env
        self.limits = limits
        self.dialogue = Dialogue(env, chat)
        self.chat = self.dialogue.chat
        stops = Stops(strings=tuple(self.dialogue.protocol.stop_strings), tokens=chat.eos_ids)
        sizes = limits.sizes(model_context, rebuilds_context=env.context is not None)
        super().__init__(stops=[stops], tokenizer=chat.tokenizer, **sizes)

    def start(self, task: Task, mode: Mode = EVALUATION) -> Transition:
        state = PathState(task, mode=mode)
        if self._is_far_too_long(task):
            return Transition(state, Finish(OVERLONG))
        if self.dialogue.worlds:
            reset = functools.partial(self.dialogue.worlds.start, task)
            return Transition(state, RunJobs([Job(_RESET, reset)]))
        return self._first_turn(state)

    def resume(self, state: PathState, result: Result) -> Transition:
        if isinstance(result, Sampled):
            return self.after_segment(state, result.tokens, result.stopped)
        if state.turn_start is None:
            return self._after_reset(state, result[0])
        if state.episode.end:
            return Transition(state, _finish(state, result[0]))
        return self.after_calls(state, result)

    def fits(self, task: Task) -> bool:
        """Whether the task's prompt is within the limit, without a world's first observation."""
        if self._is_far_too_long(task):
            return False
        prompt = self.dialogue.protocol.prompt(self.dialogue.messages(task, task.question))
        return len(prompt) <= self.longest_prompt

    def wrong_score(self, task: Task) -> Score:
        return scoring.wrong_score(self.env, task, self.limits.max_turns)

    def cut(self, state: PathState) -> Transition:
        state = state.with_episode(end=End.CUT)
        return Transition(state, self._request(state))

    def tokens_of(self, state: PathState, reply: Any) -> list[int]:
        if callable(reply):
            reply = resolve(reply(list(detached(state.episode).messages)))
        return self.dialogue.tokens_of(reply, state.lead)

    def fail(self, state: PathState, error: str) -> Transition:
        state = dataclasses.replace(state.with_episode(end=End.TOOL_FAILURE), failure=error)
        return Transition(state, self._request(state))

    def retry(self, state: PathState) -> Transition | None:
        assert self.env.feedback
        with blamed("The environment's feedback"):
            text = self.env.feedback(detached(state.task), detached(state.episode))
            tokens = self.chat.follow_up([{"role": "user", "content": text}], closed=state.closed)
        state = state.extended(len(tokens), "user", [text])
        state = state.with_episode(end=None, answer=None, calls=0)
        state = dataclasses.replace(state, turn_tokens=0, response="")
        if self.budget(state) < 1:
            return None
        return self._open_turn(state, tokens, notes=None)

    def prompt(self, task: Task, hint: str = "") -> list[int]:
        """The task's prompt, with `hint` before the question. It resets any world to write it."""
        observation = self.dialogue.worlds.opening(task) if self.dialogue.worlds else ""
        messages = self.dialogue.messages(task, opening(hint, task.question, observation))
        return self.dialogue.protocol.prompt(messages)

    def budget(self, state: PathState) -> int:
        """How many tokens the next segment may have."""
        return min(self._room(state).values())

    def notes(self, before: PathState, after: PathState) -> Notes:
        """The notes on the turn between two states."""
        return notes_on_turn(self.env, before, after)

    def after_segment(self, state: PathState, tokens: Sequence[int], stopped: bool) -> Transition:
        """Takes in sampled tokens, which ended at a stop or, if not `stopped`, at the budget."""
        said = self.dialogue.read(state.lead, tokens)
        state = dataclasses.replace(
            state.extended(len(tokens), "assistant", [said.text]),
            turn_tokens=state.turn_tokens + len(tokens),
            response=state.response + said.with_lead,
            closed=tokens[-1] in self.chat.eos_ids,
        )
        if not stopped:
            return self._end(state, self._tightest_limit(state))
        written = self.dialogue.protocol.parse(said.text, closed=state.closed)
        if not written:
            return self._end(state, End.FINISHED)
        if state.episode.calls >= self._max_turns(state):
            return self._refuse_calls(state)._replace(events=["calls_past_limit"])
        requests = tuple(calls.checked(self.dialogue, call) for call in written)
        return self.after_calls(dataclasses.replace(state, requests=requests, results=()), [])

    def after_calls(self, state: PathState, outcomes: Sequence[Outcome]) -> Transition:
        """Takes in the outcomes of some of a turn's calls, and asks for the next ones."""
        progress = calls.take_outcomes(self.dialogue, state, outcomes)
        if progress.jobs:
            transition = Transition(progress.state, RunJobs(progress.jobs))
        elif progress.end:
            transition = self._end(progress.state, progress.end)
        else:
            transition = self._observe(progress.state)
        return transition._replace(events=[*progress.events, *transition.events])

    def scorer(self, state: PathState, *, training: bool) -> Job:
        """The job that gives an ended episode its `Score`."""
        return Job(_SCORER, functools.partial(self._score, state, training))

    def _score(self, state: PathState, training: bool) -> Score:
        episode = state.episode
        if self.dialogue.worlds and state.world:
            self.dialogue.worlds.leave(state.world)
        if episode.end == End.CUT or state.failure:
            return UNSCORED
        if state.world:
            score = scoring.score_world(self.env, episode, state.world.last, self._max_turns(state))
        else:
            is_strict = training and self.dialogue.format == "paper"
            score = scoring.score_answer(
                self.env, state.task, episode, state.response, check_format=is_strict
            )
        return scoring.with_reward(score, self.env, state.task, episode)

    def _after_reset(self, state: PathState, outcome: Outcome) -> Transition:
        if state.world:  # The job has closed the world of a prompt that is too long.
            return Transition(state, Finish(OVERLONG))
        if outcome.error:  # Every path is then an empty turn that has failed.
            failed = Finish(End.TOOL_FAILURE, error=f"{_RESET} failed: {outcome.error}")
            return Transition(state, failed, opens_turn=True)
        state = dataclasses.replace(state, world=outcome.value)
        transition = self._first_turn(state)
        if transition.opens_turn:
            return transition
        assert self.dialogue.worlds
        leave = functools.partial(self.dialogue.worlds.leave, outcome.value)
        return Transition(state, RunJobs([Job("Closing the world", leave)]))

    def _first_turn(self, state: PathState) -> Transition:
        messages = self.dialogue.messages(state.task, _question(state))
        prompt = self.dialogue.protocol.prompt(messages)
        if len(prompt) > self.longest_prompt:
            return Transition(state, Finish(OVERLONG))
        episode = Episode(messages=messages)
        state = dataclasses.replace(state, context_tokens=len(prompt), episode=episode)
        return self._open_turn(state, prompt, notes_on_prompt(state))

    def _refuse_calls(self, state: PathState) -> Transition:
        """Tells the policy that no calls are left. Its turn goes on."""
        notice = self.dialogue.protocol.notice(LIMIT_NOTICE, closed=state.closed)
        state = state.extended(len(notice), "user", [LIMIT_NOTICE])
        state = dataclasses.replace(state, lead=self.chat.lead(notice))
        if self.budget(state) < 1:
            return self._end(state, self._tightest_limit(state))
        return Transition(state, self._request(state), notice)

    def _observe(self, state: PathState) -> Transition:
        """Ends a turn whose calls are all answered."""
        protocol = self.dialogue.protocol
        texts = [f"Error: {r.error}" if r.error else r.value for r in state.results]
        names = [call.name for call in state.requests]
        frame = functools.partial(protocol.results, closed=state.closed, names=names)
        observation = fit(frame, texts, self.limits.max_observation_tokens)
        state = state.with_episode(turn_rewards=(*state.episode.turn_rewards, state.turn_reward))
        response = state.response + protocol.empty_result
        state = dataclasses.replace(state, response=response, turn_reward=0.0)

        if state.world and state.world.last.done:
            return self._end(_having_seen(state, observation.texts, tokens=0), End.FINISHED)
        if state.world and state.episode.calls + 1 == self._max_turns(state):
            return self._end(_having_seen(state, observation.texts, tokens=0), End.OUT_OF_TURNS)

        if self.env.context:
            state = _having_seen(state, observation.texts, tokens=0)
            prompt = self.dialogue.protocol.prompt(self._rebuilt_messages(state))
            state = dataclasses.replace(state, context_tokens=0).extended(len(prompt))
            transition = self._next_turn(state, [], Context(turn=None, tokens=prompt))
        else:
            room = self._room(state)[End.CONTEXT_FULL]
            if len(observation.tokens) > room:
                observation = fit(frame, texts, room - _ROOM_TO_ANSWER)
            if not observation.tokens:
                return self._end(state, End.CONTEXT_FULL)
            state = _having_seen(state, observation.texts, tokens=len(observation.tokens))
            transition = self._next_turn(state, observation.tokens, CONTINUE)
        if observation.texts != texts:
            return transition._replace(events=["observations_cut"])
        return transition

    def _rebuilt_messages(self, state: PathState) -> Sequence[Message]:
        assert self.env.context
        task = state.task
        if state.world and self.env.context is from_memory:
            task = dataclasses.replace(task, question=_question(state))
        with blamed("The environment's context"):
            text = self.env.context(detached(task), detached(state.episode))
            if not isinstance(text, str):
                raise TypeError(f"it must return text, not {text!r:.80}")
        return self.dialogue.messages(state.task, text)

    def _next_turn(self, state: PathState, tokens: list[int], context: Context) -> Transition:
        state = dataclasses.replace(state, turn_tokens=0)
        if self.budget(state) < 1:  # The new turn is an empty leaf, so nothing reads the tokens.
            state = self._with_end(state, self._tightest_limit(state))
            tokens = []
        return self._open_turn(state, tokens, self._notes_if_training(state), context)

    def _open_turn(
        self, state: PathState, tokens: list[int], notes: Notes | None, context: Context = CONTINUE
    ) -> Transition:
        state = dataclasses.replace(state, lead=self.chat.lead(tokens or context.tokens))
        state = dataclasses.replace(state, turn_start=state)
        request = self._request(state, context)
        return Transition(state, request, tokens, opens_turn=True, notes=notes)

    def _end(self, state: PathState, end: End) -> Transition:
        state = self._with_end(state, end)
        return Transition(state, self._request(state), notes=self._notes_if_training(state))

    def _request(self, state: PathState, context: Context = CONTINUE) -> Request:
        if state.episode.end:
            return RunJobs([self.scorer(state, training=state.mode.training)])
        return Sample(role=POLICY, context=context, stops=self.stops[0], budget=self.budget(state))

    def _with_end(self, state: PathState, end: End) -> PathState:
        if self.dialogue.format == "plain" and end != End.FINISHED:
            answer = None  # Nothing marks a plain answer, and this text is cut off or a call.
        else:
            last_turn = state.episode.texts("assistant")[-1]
            answer = self.dialogue.read_answer(state.response, last_turn)
        return state.with_episode(end=end, answer=answer)

    def _notes_if_training(self, state: PathState) -> Notes | None:
        if not state.mode.training or state.failure:
            return None
        assert state.turn_start
        return self.notes(state.turn_start, state)

    def _room(self, state: PathState) -> dict[End, int]:
        """The tokens that are left under each limit, by the end that it causes."""
        room = {
            End.RESPONSE_LIMIT: self.limits.max_response_tokens - state.episode.response_tokens,
            End.CONTEXT_FULL: self.context - state.context_tokens,
        }
        if self.limits.max_turn_tokens:
            room[End.TURN_LIMIT] = self.limits.max_turn_tokens - state.turn_tokens
        return room

    def _tightest_limit(self, state: PathState) -> End:
        room = self._room(state)
        return min(room, key=lambda end: room[end])

    def _max_turns(self, state: PathState) -> int:
        return state.mode.max_turns or self.limits.max_turns

    def _is_far_too_long(self, task: Task) -> bool:
        """Whether the question cannot fit in any tokens, so that it need not be tokenised."""
        return len(task.question) > self.longest_prompt * LONGEST_TOKEN


def _finish(state: PathState, scorer: Outcome) -> Finish:
    assert state.episode.end
    if state.failure or scorer.error:
        error = state.failure or f"{_SCORER} failed: {scorer.error}"
        return Finish(state.episode.end, episode=state.episode, error=error)
    return Finish(state.episode.end, scorer.value, state.episode)


def _question(state: PathState) -> str:
    """The task's question, and any world's first observation."""
    return opening(state.task.question, state.world.opening if state.world else "")


def _having_seen(state: PathState, results: Sequence[str], *, tokens: int) -> PathState:
    state = state.extended(tokens, "tool", results)
    return state.with_episode(calls=state.episode.calls + 1)
