"""What a program calls its roles through."""

import concurrent.futures
import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl_jax.agents.hosted.exchange import Call, Message, Refusal, Reply, Request
from agentrl_jax.agents.hosted.session import Lane, Session, episode_is_over
from agentrl_jax.base.arguments import expect
from agentrl_jax.base.errors import ToolError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.roles import Role
from agentrl_jax.tools.tool import EpisodeState, Tool, as_tool

_LANE = contextvars.ContextVar[Lane]("lane", default=())


class EpisodeIsOver(BaseException):
    """Unwinds a user's code, past any handler of ordinary exceptions."""


@dataclasses.dataclass(frozen=True)
class Said:
    """What `team.ask` returns.

    Attributes:
      text: the role's last reply, without its reasoning.
      messages: the conversation, up to that reply.
      reply_ids: of the replies that this `ask` has sampled.
    """

    text: str
    messages: tuple[Message, ...] = dataclasses.field(repr=False)
    reply_ids: tuple[str, ...] = dataclasses.field(repr=False)


class Team:
    """The roles of one episode."""

    def __init__(self, session: Session, roles: Mapping[str, Role], task: Task):
        self._session = session
        self._roles = roles
        self._task = task
        self._state = EpisodeState()
        self._rewards: dict[str, float] = {}

    def play(self, program: Callable[[Task, "Team"], Any]) -> Any:
        """Runs the program. Returns its reward with those of single calls, as an agent would."""
        value = program(self._task, self)
        if not self._rewards:
            return value
        if value is None:
            return self._rewards
        parts = value if isinstance(value, Mapping) else {"reward": value}
        return {**parts, **self._rewards}

    def ask(
        self,
        role: str,
        message: str,
        *,
        after: Said | None = None,
        tools: Sequence[Callable[..., Any]] = (),
    ) -> Said:
        """Sends a role a message, and runs its tools until it replies without a call.

        Args:
          role: its name.
          message: from the user.
          after: an earlier answer, whose conversation this continues. Unset: a new one.
          tools: beside the role's own. They may ask roles themselves.
        """
        expect("message", message, str, "text, such as the `text` of an answer")
        settings = self._roles.get(role, Role())
        offered = {tool.schema.name: tool for tool in [*settings._tools, *map(as_tool, tools)]}
        schemas = tuple(tool.schema for tool in offered.values())
        messages = [*(after.messages if after else ()), Message("user", message)]
        reply_ids: list[str] = []
        while True:
            choice = "auto" if len(reply_ids) < settings.max_turns else "none"
            reply = self._reply_to(Request(role, tuple(messages), schemas, tool_choice=choice))
            reply_ids.append(reply.id)
            messages.append(reply.message)
            if not reply.message.calls:
                return Said(reply.message.text, tuple(messages), tuple(reply_ids))
            messages += self._results(offered, reply.message.calls)

    def together(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """`function(item)` for each item, all at once. The results are in the items' order."""
        items = list(items)
        if not items:
            return []
        parent = _LANE.get()
        results: list[concurrent.futures.Future] = [concurrent.futures.Future() for _ in items]
        unfinished = set(range(len(items)))
        lock = threading.Lock()

        def run(number: int) -> None:
            _LANE.set((*parent, number))
            try:
                results[number].set_result(function(items[number]))
            except BaseException as error:
                results[number].set_exception(error)
            with lock:
                unfinished.remove(number)
                if unfinished:  # The last one hands its place back to the waiting parent.
                    self._session.add_running(-1)

        self._session.add_running(len(items) - 1)
        threads = [threading.Thread(target=run, args=[i], daemon=True) for i in range(len(items))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [result.result() for result in results]

    def reward(self, said: Said, value: float) -> None:
        """Gives a reward to the replies of one `ask` alone. It is no part of the episode's."""
        expect("said", said, Said, "what team.ask returns")
        self._rewards.update(dict.fromkeys(said.reply_ids, value))

    def _reply_to(self, request: Request) -> Reply:
        answer = self._session.ask(request, lane=_LANE.get()).result()
        if not isinstance(answer, Refusal):
            return answer
        if answer.code == episode_is_over().code:
            raise EpisodeIsOver
        raise Refusal(str(answer), answer.code, answer.status, answer.end)

    def _results(self, tools: Mapping[str, Tool], calls: Sequence[Call]) -> list[Message]:
        """Calls run at once, unless one of the tools changes something."""
        result_of = functools.partial(self._result, tools)
        in_order = any(tool.side_effects or tool.state_parameter for tool in tools.values())
        texts = list(map(result_of, calls)) if in_order else self.together(result_of, calls)
        return [Message("tool", x, call_id=call.id) for call, x in zip(calls, texts, strict=True)]

    def _result(self, tools: Mapping[str, Tool], call: Call) -> str:
        if call.name not in tools:
            return f"Error: there is no such tool; use {', '.join(tools)}"
        tool = tools[call.name]
        try:
            arguments = tool.check(call.arguments)
        except (ValueError, RecursionError) as error:
            return f"Error: {error}"
        if tool.state_parameter:
            result, state = tool.run_on(self._state, self._task, arguments)
            self._state = EpisodeState(state)
        else:
            result = tool.run(self._task, arguments)
        return f"Error: {result.reason}" if isinstance(result, ToolError) else result
