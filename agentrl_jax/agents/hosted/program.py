"""The program that plays an agent or a program with roles: each of its calls is a turn."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import NamedTuple

from agentrl_jax.agents.hosted import scoring
from agentrl_jax.agents.hosted.driving import Driver, Stop
from agentrl_jax.agents.hosted.history import Exchange, History, Text
from agentrl_jax.agents.hosted.session import Ending
from agentrl_jax.agents.hosted.transcript import Transcript, as_conversation, conversation_key
from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.program import (
    CONTINUE,
    EVALUATION,
    OVERLONG,
    UNSCORED,
    WITHDRAWN,
    Context,
    Finish,
    Mode,
    Notes,
    Program,
    Result,
    RunJobs,
    Sample,
    Sampled,
    Stops,
    Transition,
)
from agentrl_jax.base.errors import import_extra
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.episode import End
from agentrl_jax.envs.reward import Score
from agentrl_jax.envs.roles import POLICY
from agentrl_jax.envs.scoring import wrong_score
from agentrl_jax.text.chat import Chat
from agentrl_jax.tools.executor import Job, Outcome


class _Root(NamedTuple):
    """Before the first turn. `first` holds the outcome of the first run, until a chain takes it."""

    history: History
    first: list[Stop]


class Hosted(Program):
    """Runs the user's code once for each chain. A branch runs it again, and replays its past.

    The first run's first prompt becomes the root. Chains that ask the same share it, and any other
    has a context of its own. Each later request continues the longest text that it begins with.
    """

    def __init__(self, env: Environment, chat: Chat, limits: Limits, model_context: int):
        if not env.program:
            import_extra("aiohttp", "agents", "An agent")
        self.env = env
        self.limits = limits
        self.chat = chat
        sizes = limits.sizes(model_context, rebuilds_context=True)
        sizes["longest_response"] += sizes["longest_prompt"]  # A chain may have its own prompt.
        sampled = {name: role for name, role in env.roles.items() if not role.script}
        super().__init__(
            stops=[Stops(tokens=chat.eos_ids)],
            roles=list(dict.fromkeys([POLICY, *sampled])),
            tokenizer=chat.tokenizer,
            policies={name: x.policy for name, x in sampled.items() if x.policy != POLICY},
            frozen_models={name: x.model for name, x in sampled.items() if x.model is not None},
            **sizes,
        )
        self._transcript = Transcript(chat)
        self._driver = Driver(env, self._transcript, limits, self.context)

    def start(self, task: Task, mode: Mode = EVALUATION) -> Transition:
        history = History(task, mode)
        begin = Job("The agent", functools.partial(self._driver.begin, history))
        return Transition(_Root(history, first=[]), RunJobs([begin]))

    def resume(self, state: _Root | History, result: Result) -> Transition:
        if isinstance(result, Sampled):
            assert isinstance(state, History)
            return self._after_reply(state, result)
        outcome = result[0]
        if isinstance(state, _Root) and not state.history.texts:
            return self._after_first_run(state.history, outcome)
        history = state.history if isinstance(state, _Root) else state
        if outcome.error:
            error = f"The agent failed: {outcome.error}"
            return Transition(history, Finish(End.TOOL_FAILURE, None, history.episode, error))
        stop, finish = outcome.value
        if finish:
            notes = Notes(stop.history.data, annotations={}, next_state=0)
            return Transition(stop.history, finish, notes=notes, events=stop.events)
        return self._next_turn(stop)

    def wrong_score(self, task: Task) -> Score:
        return wrong_score(self.env, task, self.limits.max_turns)

    def cut(self, state: _Root | History) -> Transition:
        histories = [stop.history for stop in state.first] if isinstance(state, _Root) else [state]
        for history in histories:
            while history.live:
                history.live.pop().close()
        episode = (state.history if isinstance(state, _Root) else state).episode
        return Transition(state, Finish(End.CUT, UNSCORED, episode))

    def _after_first_run(self, history: History, outcome: Outcome) -> Transition:
        stop = outcome.value or Stop(history, [], Ending(error=outcome.error))
        if stop.ending and stop.ending.error and scoring.limit_reached(stop.history, stop.ending):
            return Transition(history, Finish(OVERLONG))
        asked = stop.history.asked
        prompt = asked.prompt.tokens if asked and asked.weights == POLICY else ()
        texts = (Text(POLICY, prompt),)
        first = [stop._replace(history=dataclasses.replace(stop.history, texts=texts))]
        root = _Root(dataclasses.replace(history, texts=texts), first)

        def begin_chain() -> Stop:
            try:
                return first.pop()
            except IndexError:
                return self._driver.begin(root.history)

        return Transition(root, self._job(begin_chain), prompt, opens_turn=True)

    def _after_reply(self, history: History, sampled: Sampled) -> Transition:
        asked = history.asked
        assert asked
        request = asked.request
        read = self._transcript.read(request, asked.prompt, sampled, len(history.exchanges))
        reply = read.reply
        tokens = (*asked.prompt.tokens, *sampled.tokens)
        known = {conversation_key(request, reply): tokens} if read.is_whole else {}

        heard = self._transcript.written(request, request.messages[asked.prompt.known_messages :])
        heard = [{**x, "history": True} if x["role"] == "assistant" else x for x in heard]
        said = {"role": "assistant", "content": read.text}
        if self.env.roles:
            said["name"] = asked.role
        calls = reply.message.calls
        history = history.with_episode(
            [*heard, said],
            calls=history.episode.calls + (1 if calls else 0),
            response_tokens=history.episode.response_tokens + len(sampled.tokens),
        )
        if history.mode.keeps_requests:
            answered = {"speaker": asked.role, **as_conversation(request, reply)}
            history = history.with_episode(requests=(*history.episode.requests, answered))
        history = dataclasses.replace(
            history.with_exchange(Exchange(asked.key, asked.seconds, reply)),
            texts=(*history.texts, Text(asked.weights, tokens)),
            known={**history.known, **known},
            places={**history.places, reply.id: len(history.texts)},
            data={"called": bool(calls), "invalid": read.has_invalid_call},
        )
        events = ["tool_calls"] * len(calls) + (["invalid_calls"] if read.has_invalid_call else [])
        deliver = functools.partial(self._driver.deliver, history)
        return Transition(history, self._job(deliver), events=events)

    def _next_turn(self, stop: Stop) -> Transition:
        """A request that continues the last turn is that turn's observation."""
        history, asked = stop.history, stop.history.asked
        assert asked
        tokens = asked.prompt.tokens
        earlier, shared = history.longest_beginning(asked.weights, tokens)
        rest = tokens[shared:]

        def sample(context: Context) -> Sample:
            return Sample(asked.role, context, self.stops[0], asked.budget, asked.request.stop)

        if not history.turns:  # Its turn is open already.
            return Transition(history, sample(Context(earlier, rest)), events=stop.events)
        history = history.with_episode(response_tokens=history.episode.response_tokens + len(rest))
        notes = Notes(history.data, annotations={}, next_state=zlib.crc32(asked.key) >> 1)
        if earlier == history.turns:
            texts = (*history.texts[:-1], Text(asked.weights, tokens))
            history = dataclasses.replace(history, texts=texts)
            return Transition(history, sample(CONTINUE), rest, True, notes, stop.events)
        events = stop.events if asked.prompt.known_messages else [*stop.events, "new_contexts"]
        return Transition(history, sample(Context(earlier, rest)), (), True, notes, events)

    def _job(self, run: Callable[[], Stop]) -> RunJobs:
        """Its value is where the code has stopped and, if the path ends there, the `Finish`."""

        def run_and_score() -> tuple[Stop, Finish | None]:
            stop = run()
            if stop.has_diverged:
                return stop, Finish(WITHDRAWN)
            if stop.ending:
                return stop, scoring.finish(self.env, stop.history, stop.ending)
            return stop, None

        return RunJobs([Job("The agent", run_and_score)])
