"""A recorded conversation in the tokens that a rollout of it would have."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from agentrl_jax.agents.demonstrations import Span
from agentrl_jax.agents.dialogue import Dialogue
from agentrl_jax.agents.observations import fit
from agentrl_jax.agents.rules import LIMIT_NOTICE
from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.conversations import PLAYED_IN, Conversation
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import PROTOCOLS, Environment
from agentrl_jax.text import thinking
from agentrl_jax.text.answer_formats import ANSWER_FORMATS
from agentrl_jax.text.call_forms import CallForm
from agentrl_jax.text.chat import Chat, Message
from agentrl_jax.text.protocols import ToolCall, ToolSchema
from agentrl_jax.tools.tool import Tool

_log = logging.getLogger(__name__)
_MARKED_FORMATS = ("paper", "answer_tag", "boxed")


class Turn(NamedTuple):
    """A reply, and what it follows: the `results` of the last one's calls, and other `messages`."""

    results: list[str]
    messages: list[Message]
    reply: str
    trained: bool


class Transcriber:
    """Writes conversations with an environment's prompts, protocol and answer format.

    No tool is called. What it has to change in a conversation is logged, once for each kind.

    Args:
      env: if it has no tools and no world, each conversation's own tools are offered.
      chat: the model's.
      observation_limit: the tokens to which a turn's results are cut. None keeps them whole.
    """

    def __init__(self, env: Environment, chat: Chat, observation_limit: int | None = None):
        if env.context:
            raise UsageError(
                "A conversation is trained on as one sequence, and this environment rebuilds its "
                "context each turn. Remove `rebuild_context`, or train on demonstrations."
            )
        self._env = env
        self._chat = chat
        self._observation_limit = observation_limit
        self._dialogue_for = functools.lru_cache(maxsize=256)(self._make_dialogue)
        self._shows = functools.cache(chat.shows)
        self._noted: set[str] = set()

    def check(self, conversation: Conversation) -> None:
        """Raises and logs what can be known without tokenising, which is slow."""
        with _placed(conversation):
            self._turns(self._dialogue(conversation), conversation)

    def spans(self, conversation: Conversation) -> list[Span]:
        """The prompt, and then in turn each reply and what answers it."""
        with _placed(conversation):
            dialogue = self._dialogue(conversation)
            turns = self._turns(dialogue, conversation)
            return list(self._spans(dialogue, turns, conversation.place))

    def _dialogue(self, conversation: Conversation) -> Dialogue:
        played_in = conversation.played_in
        if self._env.tools or self._env.world:
            if played_in not in (None, self._env.protocol):
                raise UsageError(f"it was played with `protocol={played_in}`. Pass that here too.")
            dialogue = self._dialogue_for("[]", True, None)
            if {tool["name"] for tool in conversation.tools} - _names(dialogue):
                self._note(conversation.place, "only the environment's tools are offered")
            return dialogue
        if played_in not in (None, *PROTOCOLS):
            raise UsageError(f"its {PLAYED_IN!r} must be one of {', '.join(PROTOCOLS)}.")
        has_calls = any(m["role"] == "tool" or "tool_calls" in m for m in conversation.messages)
        uses_tools = has_calls or bool(conversation.tools)
        return self._dialogue_for(json.dumps(conversation.tools), uses_tools, played_in)

    def _make_dialogue(
        self, tools_in_json: str, uses_tools: bool, protocol: str | None
    ) -> Dialogue:
        env = dataclasses.replace(self._env, protocol=protocol or self._env.protocol)
        offered = [Tool(ToolSchema(**tool), _never_called) for tool in json.loads(tools_in_json)]
        if offered:
            env = dataclasses.replace(env, tools=offered)
        if not uses_tools and env.answer_format:  # So the template's form of calls cannot matter.
            env = dataclasses.replace(env, protocol="tags")
        return Dialogue(env, self._chat)

    def _turns(self, dialogue: Dialogue, conversation: Conversation) -> list[Turn]:
        """An episode keeps its prompts and its flaws. Other conversations are made to fit."""
        place, is_episode = conversation.place, conversation.played_in is not None
        messages = conversation.messages if is_episode else _with_prompts(dialogue, conversation)
        messages = [_whole(dialogue, message, is_episode) for message in messages]
        turns: list[Turn] = []
        between: list[Message] = []
        for message in dialogue.with_written_calls(messages):
            if message["role"] != "assistant":
                between.append(message)
                continue
            results = list(itertools.takewhile(_is_result, between)) if turns else []
            others = between[len(results) :]
            self._check_roles(others, are_first=not turns)
            if results and dialogue.schemas and not is_episode:
                self._check_calls(dialogue, turns[-1].reply, len(results), place)
            reply = message["content"]
            has_thinking = thinking.OPEN in reply or thinking.CLOSE in reply
            if dialogue.format == "paper" and not has_thinking and not is_episode:
                reply = thinking.EMPTY + reply
            texts = [result["content"] for result in results]
            turns.append(Turn(texts, others, reply, trained=message.get("weight") != 0))
            between = []
        if between:
            self._note(place, "the messages after the last reply are not trained on")
        if not is_episode:
            turns[-1] = turns[-1]._replace(reply=self._answering(dialogue, turns[-1].reply, place))
        return turns

    def _check_roles(self, messages: Sequence[Message], *, are_first: bool) -> None:
        for index, message in enumerate(messages):
            role = message["role"]
            if role != "user" and not self._shows(role, first=are_first and index == 0):
                raise UsageError(f"the model's chat template does not show this {role!r} message.")

    def _check_calls(self, dialogue: Dialogue, reply: str, results: int, place: str) -> None:
        calls = dialogue.protocol.parse(reply, closed=not dialogue.protocol.stop_strings)
        if len(calls) != results:
            self._note(place, "results follow a reply in which this `protocol` reads other calls")

    def _answering(self, dialogue: Dialogue, reply: str, place: str) -> str:
        """The last reply with its answer marked as the environment asks, unless it is a call."""
        if dialogue.format not in _MARKED_FORMATS or dialogue.protocol.parse(reply, closed=False):
            return reply
        thought, closing, said = reply.rpartition(thinking.CLOSE)
        if dialogue.read_answer(reply, reply) is not None or not said.strip():
            return reply
        assert dialogue.format
        wanted = ANSWER_FORMATS[dialogue.format]
        marked = answer = said.strip()
        for name in _MARKED_FORMATS:
            found = ANSWER_FORMATS[name].read(said)
            if found is not None and ANSWER_FORMATS[name].write(found) in said:
                marked, answer = ANSWER_FORMATS[name].write(found), found
                break
        self._note(
            place,
            f"the last reply's answer is written as {wanted.frame}, as the reward reads it. "
            "With `answer_format=plain` it stays as it is",
        )
        before, _, after = said.rpartition(marked)
        return thought + closing + before + wanted.write(answer) + after

    def _spans(self, dialogue: Dialogue, turns: Sequence[Turn], place: str) -> Iterator[Span]:
        chat, protocol = dialogue.chat, dialogue.protocol
        closed = True
        for index, turn in enumerate(turns):
            if index == 0:
                given = protocol.prompt(turn.messages)
            elif turn.results:
                names = [x.name for x in protocol.parse(turns[index - 1].reply, closed=closed)]
                frame = functools.partial(protocol.results, closed=closed, names=names)
                given = frame(self._as_cut(frame, turn.results, place), then=turn.messages)
            elif [message["content"] for message in turn.messages] == [LIMIT_NOTICE]:
                given = protocol.notice(LIMIT_NOTICE, closed=closed)
            else:
                given = chat.follow_up(turn.messages, closed=closed)
            lead = chat.lead(given)
            reply = thinking.after_lead(lead, turn.reply)
            left_out = turn.reply.removesuffix(reply)
            if lead == thinking.EMPTY and "".join(left_out.split()) not in ("", thinking.EMPTY):
                self._note(place, "the reasoning is left out, since the template skips thinking")
            closed = not reply.endswith(protocol.stop_strings)
            end = [chat.end_of(reply)] if closed else []
            yield Span(given, trained=False)
            yield Span([*chat.encode(reply), *end], trained=turn.trained)

    def _as_cut(self, frame: Callable, texts: list[str], place: str) -> list[str]:
        if self._observation_limit is None:
            return texts
        cut = fit(frame, texts, self._observation_limit).texts
        if cut != texts:
            self._note(place, "a result is cut to `max_observation_tokens`, as in a rollout")
        return cut

    def _note(self, place: str, change: str) -> None:
        if change not in self._noted:
            self._noted.add(change)
            _log.warning("%s, and any like it: %s.", place, change)


@contextlib.contextmanager
def _placed(conversation: Conversation) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{conversation.place}: {error}") from None


def _never_called(task: Task, arguments: Any) -> NoReturn:
    raise AssertionError("A conversation holds the results of its calls.")


def _names(dialogue: Dialogue) -> set[str]:
    return {schema.name for schema in dialogue.schemas}


def _is_result(message: Message) -> bool:
    return message["role"] == "tool"


def _with_prompts(dialogue: Dialogue, conversation: Conversation) -> list[Message]:
    """The last question that is answered gets the instruction, as a task's with a history does."""
    messages: list[Message] = list(conversation.messages)
    roles = [message["role"] for message in messages]
    last_reply = max(index for index, role in enumerate(roles) if role == "assistant")
    asking = [index for index in range(last_reply) if roles[index] == "user"]
    question = messages[asking[-1]]["content"] if asking else ""
    task = Task(question, columns=conversation.columns)
    if asking:
        asked = dialogue.prompts.user_text(task, question)
        messages[asking[-1]] = {"role": "user", "content": asked}
    return dialogue.prompts.with_system(task, messages)


def _whole(dialogue: Dialogue, message: Message, may_be_invalid: bool) -> Message:
    """A reply with its reasoning in its text, and with all its calls outside it."""
    if message["role"] != "assistant":
        return message
    text = message["content"]
    calls = [ToolCall(**call["function"]) for call in message.get("tool_calls", ())]
    if not calls:
        text, calls = _without_inline_calls(dialogue, text)
    reasoning = message.get("reasoning_content", "").strip("\n")
    if reasoning and reasoning not in text.rpartition(thinking.CLOSE)[0]:
        text = f"{thinking.OPEN}\n{reasoning}\n{thinking.CLOSE}\n\n{text}"
    functions = [{"function": _checked_call(dialogue, call, may_be_invalid)} for call in calls]
    return {**message, "content": text, "tool_calls": functions}


def _without_inline_calls(dialogue: Dialogue, text: str) -> tuple[str, list[ToolCall]]:
    """Takes out the calls in `<tool_call>` tags, if they are all valid calls of offered tools."""
    thought, closing, said = text.rpartition(thinking.CLOSE)
    prose, calls = CallForm().split(said)
    if not calls or any(call.error or call.name not in _names(dialogue) for call in calls):
        return text, []
    if not prose.strip():
        prose = said.partition("<tool_call>")[0]
    return thought + closing + prose, calls


def _checked_call(dialogue: Dialogue, call: ToolCall, may_be_invalid: bool) -> dict[str, Any]:
    """Parquet gives each call the arguments of all others, as nulls. Those are left out."""
    schema = next((schema for schema in dialogue.schemas if schema.name == call.name), None)
    if schema is None:
        is_explained_elsewhere = not dialogue.schemas and dialogue.protocol.shows_errors
        if not is_explained_elsewhere and not may_be_invalid:
            offered = ", ".join(sorted(_names(dialogue))) or "none"
            raise UsageError(f"a reply calls {call.name!r}, and the tools offered are: {offered}.")
        return {"name": call.name, "arguments": call.arguments}
    known = schema.parameters.get("properties", {})
    given = call.arguments.items()
    arguments = {name: value for name, value in given if value is not None or name in known}
    return {"name": call.name, "arguments": arguments}
