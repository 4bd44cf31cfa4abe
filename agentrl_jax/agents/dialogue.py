"""An environment in one model's words: its prompts, its protocol and its answers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentrl_jax.agents.prompts import Prompts
from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.messages import parse_messages
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import PROTOCOLS, Environment, Move, is_plain, tools_of
from agentrl_jax.envs.worlds import Worlds
from agentrl_jax.text import thinking
from agentrl_jax.text.answer_formats import ANSWER_FORMATS
from agentrl_jax.text.chat import Chat, Message
from agentrl_jax.text.native import native_protocol
from agentrl_jax.text.protocols import ToolCall, ToolProtocol, ToolSchema
from agentrl_jax.text.tags import PAPER_FRAME, SEARCH_R1_FRAME, TagProtocol
from agentrl_jax.tools.tool import Tool


class Said(NamedTuple):
    """A sampled segment. Its `text` begins with `<think>` if the template opened that for it.

    `with_lead` also has the empty thinking of a template that skips it, for checks of the format.
    """

    text: str
    with_lead: str


class Dialogue:
    """Writes an environment's prompts and demonstrations, and reads its answers.

    Attributes:
      chat: the model's, which knows the tags of these tools.
      tools: by name.
      worlds: None if the environment has no world.
      actions: the world's, by name.
      schemas: of the tools and the actions.
      protocol: how calls and their results are written.
      format: the name of the answer format. A world takes no answer, and has none.
      system_prompt: the environment's, or else one that explains the protocol and the format.
      prompts: the system prompt and the instruction, to be filled in for a task.
    """

    def __init__(self, env: Environment, chat: Chat):
        _refuse_unless_plain(env)
        self.tools = tools_of(env)
        self.actions: dict[str, Tool] = {}
        self.worlds: Worlds | None = None
        self.format: str | None = None
        if env.world:
            self.worlds = Worlds(env.world, env.fork, env.idle_reward)
            self.actions = self.worlds.actions()
        else:
            self.format = env.answer_format or PROTOCOLS[env.protocol]
        for name in self.tools.keys() & self.actions.keys():
            raise UsageError(f"A tool and an action of the world are both called {name!r}.")
        self.schemas = [tool.schema for tool in (self.tools | self.actions).values()]
        calls_in_tags = env.protocol != "json"
        self.chat = chat.with_tags(schema.name for schema in self.schemas if calls_in_tags)
        self.protocol = _protocol(env.protocol, self.chat, self.schemas)
        if env.system_prompt is None:
            self.system_prompt = self._guide()
            self.prompts = Prompts("", env.instruction, guide=self.system_prompt)
        else:
            self.system_prompt = env.system_prompt
            self.prompts = Prompts(env.system_prompt, env.instruction)

    def messages(self, task: Task, question: str) -> tuple[Message, ...]:
        """The messages of a task's prompt, in which `question` stands for its question."""
        earlier = self.with_written_calls(parse_messages(task.history, "A task's history"))
        history = [{**message, "history": True} for message in earlier]
        asked = {"role": "user", "content": self.prompts.user_text(task, question)}
        return tuple(self.prompts.with_system(task, [*history, asked]))

    def with_written_calls(self, messages: Sequence[Message]) -> list[Message]:
        """Moves `tool_calls` into the text of their messages, as the policy would write them.

        Where a turn can make only one call, each further call follows the result of the last.
        """
        written: list[Message] = []
        waiting: list[Message] = []
        for message in messages:
            if waiting and written[-1]["role"] == "tool":
                written.append(waiting.pop(0))
            if not message.get("tool_calls"):
                written.append(message)
                continue
            calls = [ToolCall(**call["function"]) for call in message["tool_calls"]]
            segments = self.protocol.write_all(calls, message["content"])
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            waiting = [{**rest, "content": segment} for segment in segments]
            written.append(waiting.pop(0))
        if waiting:
            raise UsageError("Calls in tags are made one at a time, so each needs its result.")
        return written

    def read(self, lead: str, tokens: Sequence[int]) -> Said:
        """The text of sampled tokens, which follow what `Chat.lead` found."""
        text = self.chat.decode(tokens)
        if lead == thinking.OPEN and not thinking.starts_thinking(text):
            text = lead + text
        return Said(text, with_lead=lead + text if lead == thinking.EMPTY else text)

    def read_answer(self, response: str, last_turn: str) -> str | None:
        """The paper's format reads the whole response, and the others its last turn.

        None reads thinking that is never closed, even if an earlier turn opened it.
        """
        if self.format is None:
            return None
        if self.format == "paper":
            text = thinking.without_unfinished(response)
        elif thinking.is_unfinished(response[: response.rfind(last_turn)]):
            text = thinking.OPEN + last_turn
        else:
            text = last_turn
        return ANSWER_FORMATS[self.format].read(text)

    def write(self, move: Move, lead: str = "") -> str:
        """The text of a demonstration's turn, after what `Chat.lead` found."""
        text = ""
        if move.thought or self.format == "paper":
            text = f"{thinking.OPEN}{move.thought}{thinking.CLOSE}"
        if move.tool:
            if move.tool not in (schema.name for schema in self.schemas):
                raise UsageError(f"A demonstration calls {move.tool!r}, which is no tool.")
            text = self.protocol.write(ToolCall(move.tool, move.arguments), text)
        elif move.answer is not None and self.format is not None:
            text += ANSWER_FORMATS[self.format].write(str(move.answer))
        return thinking.after_lead(lead, text)

    def tokens_of(self, reply: Move | str, lead: str) -> list[int]:
        """A whole turn as the policy would sample it, up to its stop string or an end token."""
        stops = self.protocol.stop_strings
        if isinstance(reply, Move):
            text = self.write(reply, lead)
            has_stopped = bool(reply.tool and stops)
        elif isinstance(reply, str):
            ends = [reply.index(stop) + len(stop) for stop in stops if stop in reply]
            text = thinking.after_lead(lead, reply[: min(ends, default=None)])
            has_stopped = bool(ends)
        else:
            raise TypeError(f"a reply must be text or a Move, not {reply!r:.60}")
        tokens = self.chat.encode(text)
        return tokens if has_stopped else [*tokens, self.chat.end_of(text)]

    def _guide(self) -> str:
        aim = "Act until the task is done." if self.worlds else "Answer the question."
        answering = ANSWER_FORMATS[self.format].guide if self.format else ""
        return _joined("\n", [aim, self.protocol.guide, answering])


def opening(*parts: str) -> str:
    """What stands for the question: with a hint before it, or a world's observation after."""
    return _joined("\n\n", parts)


def _refuse_unless_plain(env: Environment) -> None:
    if not is_plain(env):
        raise UsageError(
            "This needs one environment with its own prompt. An agent, a program or a mix works "
            "only in `train` and `eval`, without an `endpoint`. For a warm start, give `sft` "
            "conversations and no environment."
        )


def _protocol(name: str, chat: Chat, schemas: Sequence[ToolSchema]) -> ToolProtocol:
    if name == "json":
        return native_protocol(chat, schemas)
    frame = SEARCH_R1_FRAME if name == "search_r1" else PAPER_FRAME
    return TagProtocol(chat, schemas, frame)


def _joined(separator: str, parts: Iterable[str]) -> str:
    return separator.join(part for part in parts if part)
