"""The jobs that run a user's code up to its next request, from the start if need be."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from agentrl_jax.agents.hosted import launching
from agentrl_jax.agents.hosted.exchange import OVERFLOW, Message, Refusal, Reply, Request
from agentrl_jax.agents.hosted.history import Asked, Exchange, History
from agentrl_jax.agents.hosted.session import Ending, Session
from agentrl_jax.agents.hosted.transcript import Transcript, reply_id
from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.observations import LONGEST_TOKEN
from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.episode import End
from agentrl_jax.envs.roles import POLICY, Role
from agentrl_jax.tools.waiting import renew, resolve

# A replay waits this long for a request while another one is there, and then counts as diverged.
_LEAST_PATIENCE = 1.0  # In seconds.
_PATIENCE_FACTOR = 3  # On the time that the request took at first.
_ANY_ROLE = Role()


class Stop(NamedTuple):
    """Where a job has left the code: at the history's `asked`, at its `ending`, or diverged."""

    history: History
    events: list[str]
    ending: Ending | None = None
    has_diverged: bool = False


@dataclasses.dataclass(frozen=True)
class Driver:
    """`context` is the most tokens that a turn can see."""

    env: Environment
    transcript: Transcript
    limits: Limits
    context: int

    def begin(self, history: History) -> Stop:
        """Starts the code for a history in which nothing has been asked."""
        with _closed_on_error(Session()) as session:
            launching.launch(self.env, history.task, session)
            return self._go_on(session, history, events=[])

    def deliver(self, history: History) -> Stop:
        """Gives the code the history's last answer. A branch first has to replay the others."""
        if history.live:  # Branches begin only after the path that they leave has ended.
            return self._answer(history.live.pop(), history, events=[])
        with _closed_on_error(Session()) as session:
            launching.launch(self.env, history.task, session)
            for number, exchange in enumerate(history.exchanges, 1):
                patience = _LEAST_PATIENCE + _PATIENCE_FACTOR * exchange.seconds
                if not session.find(exchange.key, patience):
                    session.close()
                    return Stop(history, ["replays", "diverged_replays"], has_diverged=True)
                if number < len(history.exchanges):
                    session.answer(exchange.answer)
                renew()
        return self._answer(session, history, events=["replays"])

    def _answer(self, session: Session, history: History, events: list[str]) -> Stop:
        with _closed_on_error(session):
            session.answer(history.exchanges[-1].answer)
            return self._go_on(session, history, events)

    def _go_on(self, session: Session, history: History, events: list[str]) -> Stop:
        """Answers by itself the requests that are refused, and those of scripted roles."""
        began = time.monotonic()
        while request := session.next_request():
            seconds = time.monotonic() - began
            answer: Reply | Refusal
            try:
                name, role = self._role_of(request)
                instructed = _instructed(request, role)
                if not role.script:
                    asked = self._asked(history, instructed, name, role)
                    asked = asked._replace(key=request.key, seconds=seconds)
                    return Stop(dataclasses.replace(history, asked=asked, live=[session]), events)
                history, answer = self._scripted(history, instructed, name, role)
            except Refusal as refusal:
                answer = refusal.with_traceback(None)
                events.append("refused_requests")
            history = history.with_exchange(Exchange(request.key, seconds, answer))
            session.answer(answer)
            began = time.monotonic()
        session.close()
        return Stop(dataclasses.replace(history, asked=None), events, session.ending)

    def _role_of(self, request: Request) -> tuple[str, Role]:
        roles = self.env.roles
        if not roles:
            return POLICY, _ANY_ROLE
        if request.model not in roles:
            message = f"There is no role {request.model!r:.80}. Use one of {', '.join(roles)}."
            raise Refusal(message, "model_not_found", status=404)
        return request.model, roles[request.model]

    def _asked(self, history: History, request: Request, name: str, role: Role) -> Asked:
        """Raises a `Refusal` if the limits leave no room for a reply."""
        limits = self.limits
        most_calls = (history.mode.max_turns or limits.max_turns) + 1
        if history.turns >= most_calls:
            message = f"This episode has made its {most_calls} calls (see max_turns)."
            raise Refusal(message, "max_turns_exceeded", end=End.OUT_OF_TURNS)
        longest = self.context - 1
        if not history.turns:
            longest = min(longest, limits.max_prompt_tokens)
        characters = len(request.tools_json) + sum(len(x.text) for x in request.messages)
        if characters > longest * LONGEST_TOKEN:  # It need not be tokenised.
            raise _overflow(longest, f"{characters} characters")
        try:
            prompt = self.transcript.prompt(request, history.known)
        except UsageError as error:
            raise Refusal(str(error)) from None
        if len(prompt.tokens) > longest:
            raise _overflow(longest, f"{len(prompt.tokens)} tokens")

        weights = name if role.model is not None else role.policy
        _, shared = history.longest_beginning(weights, prompt.tokens)
        added = len(prompt.tokens) - shared if history.turns else 0
        left = limits.max_response_tokens - history.episode.response_tokens - added
        if left < 1:
            most = limits.max_response_tokens
            message = f"This episode has used its {most} tokens (see max_response_tokens)."
            raise Refusal(message, OVERFLOW, end=End.RESPONSE_LIMIT)
        wishes = filter(None, [request.max_tokens, role.max_tokens, limits.max_turn_tokens])
        budget = min(left, self.context - len(prompt.tokens), *wishes)
        return Asked(b"", 0, request, name, weights, prompt, budget)

    def _scripted(
        self, history: History, request: Request, name: str, role: Role
    ) -> tuple[History, Reply]:
        assert role.script
        messages: Any = self.transcript.written(request, request.messages)
        text = resolve(role.script(messages))
        if not isinstance(text, str):
            raise TypeError(f"the script of the role {name!r} returned {text!r:.60}, and no text")
        said: Mapping[str, str] = {"role": "user", "name": name, "content": text}
        reply = Reply(reply_id(len(history.exchanges)), Message("assistant", text))
        return history.with_episode([said]), reply


def _instructed(request: Request, role: Role) -> Request:
    if not role.instruction:
        return request
    system, rest = role.instruction, request.messages
    if rest[0].role == "system":
        system, rest = f"{system}\n\n{rest[0].text}", rest[1:]
    return dataclasses.replace(request, messages=(Message("system", system), *rest))


def _overflow(longest: int, size: str) -> Refusal:
    message = (
        f"This model's maximum context length is {longest} tokens, and the request has {size}."
    )
    return Refusal(message, OVERFLOW, end=End.CONTEXT_FULL)


@contextlib.contextmanager
def _closed_on_error(session: Session) -> Iterator[Session]:
    try:
        yield session
    except BaseException:
        session.close()
        raise
