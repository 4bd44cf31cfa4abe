"""Tool calls in the form that the model's own chat template gives them."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.text import call_forms, thinking
from agentrl_jax.text.call_forms import CallForm, GemmaCalls
from agentrl_jax.text.chat import AWAITS_RESULTS, Chat, Message, Quoted
from agentrl_jax.text.protocols import ToolCall, ToolSchema

_PROBE = "probe_function"
_PROBE_TOOL = ToolSchema("probe_offer", "Probes.", {"type": "object", "properties": {}})
_QUESTION = {"role": "user", "content": "?"}
# By how a template begins a call of the probe.
_FORMS = {
    rf'<tool_call>\s*\{{\s*"name":\s*"{_PROBE}"': CallForm,
    rf'\{{"name": "{_PROBE}", "parameters"': call_forms.BareCalls,
    rf"<tool_call>\s*<function={_PROBE}>": call_forms.XmlCalls,
    rf"<function_calls>{_PROBE}\(": call_forms.PythonCalls,
    rf"<\|tool_call>call:{_PROBE}": GemmaCalls,
    r"respond with <\|tool_call\|>": call_forms.ListedCalls,  # It explains calls, and writes none.
}
STAND_IN = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\nWrite each call like this:\n"
    '<tool_call>\n{{"name": "its name", "arguments": {{"a parameter": "its value"}}}}\n</tool_call>'
)


class JsonProtocol:
    """A turn is a whole assistant message, with any number of calls in one of the `call_forms`.

    A template that knows no tools gets Hermes's form, explained in the system message. One that has
    no role for results gets them in a user message. `native_protocol` makes the right one.
    """

    guide = ""
    stop_strings: tuple[str, ...] = ()
    shows_errors = True
    empty_result = "\n"

    def __init__(self, chat: Chat, tools: Sequence[ToolSchema]):
        self._tools = [_offered(tool) for tool in tools]
        self._native = knows_tools(chat)
        self._form = _form_of(chat)(tools)
        probing = chat.with_tools([_offered(_PROBE_TOOL)])
        self._has_tool_role = self._native and probing.shows("tool")
        self._chat = chat.with_tools(self._tools) if self._native and tools else chat

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        messages = self._in_known_roles(messages)
        if self._native or not self._tools:
            return self._chat.prompt(messages)
        listed = (json.dumps(tool, ensure_ascii=False) for tool in self._tools)
        system = STAND_IN.format(tools="\n".join(listed))
        if messages and messages[0]["role"] == "system":
            system = messages[0]["content"] + "\n\n" + system
            messages = messages[1:]
        return self._chat.prompt([{"role": "system", "content": system}, *messages])

    def parse(self, text: str, *, closed: bool) -> list[ToolCall]:
        _, calls = self._form.split(
            thinking.spoken(text)
        )  # One that is only considered is not made.
        return calls

    def write(self, call: ToolCall, before: str = "") -> str:
        return before + self._form.write([call])

    def write_all(self, calls: Sequence[ToolCall], before: str) -> list[str]:
        if before and not before.endswith("\n"):
            before += self._form.gap
        return [before + self._form.write(calls)]

    def opening(self, name: str | None) -> str:
        """How any call begins, or one of the tool `name`. A reply that is given it makes a call."""
        return self._form.opening(name)

    def without_calls(self, text: str) -> str:
        """What a reply with calls says beside them."""
        prose, _ = self._form.split(text)
        return prose

    def results(
        self,
        texts: Sequence[str],
        *,
        closed: bool,
        then: Sequence[Message] = (),
        names: Sequence[str] = (),
    ) -> list[int]:
        messages = [{"role": "tool", "content": text} for text in texts]
        return self._chat.follow_up(self._in_known_roles([*messages, *then]), closed=closed)

    def notice(self, text: str, *, closed: bool) -> list[int]:
        return self._chat.follow_up([{"role": "user", "content": text}], closed=closed)

    def _in_known_roles(self, messages: Sequence[Message]) -> list[Message]:
        known: list[Message] = []
        for role, group in itertools.groupby(messages, key=lambda message: message["role"]):
            if role != "tool" or self._has_tool_role:
                known += group
                continue
            texts = (self._chat.quote_result(message["content"]) for message in group)
            blocks = (f"<tool_response>\n{text}\n</tool_response>" for text in texts)
            known.append({"role": "user", "content": Quoted("\n".join(blocks))})
        return known


class InlineProtocol(JsonProtocol):
    """Gemma 4's. The model's message goes on after its calls, and their results are part of it.

    It ends its calls with the token that opens the first result.
    """

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        earlier, unfinished = self._folded(messages)
        return self._chat.prompt(earlier) + self._chat.encode(unfinished)

    def results(
        self,
        texts: Sequence[str],
        *,
        closed: bool,
        then: Sequence[Message] = (),
        names: Sequence[str] = (),
    ) -> list[int]:
        later = list(itertools.dropwhile(lambda message: message["role"] == "tool", then))
        texts = [*texts, *(message["content"] for message in then[: len(then) - len(later)])]
        inline = self._inline(texts, names)
        tokens = self._chat.encode(
            Quoted(inline.removeprefix(AWAITS_RESULTS) if closed else inline)
        )
        if not later:
            return tokens
        earlier, unfinished = self._folded(later)
        tokens += self._chat.follow_up(earlier, closed=closed and not texts)
        return tokens + self._chat.encode(unfinished)

    def notice(self, text: str, *, closed: bool) -> list[int]:
        return self.results([text], closed=closed)

    def _inline(self, texts: Sequence[str], names: Sequence[str]) -> str:
        written = ""
        for text, name in itertools.zip_longest(texts, names[: len(texts)]):
            name = self._chat.quote_result(name or "unknown")
            value = GemmaCalls.QUOTE + self._chat.quote_result(text) + GemmaCalls.QUOTE
            written += f"{AWAITS_RESULTS}response:{name}{{value:{value}}}<tool_response|>"
        return written

    def _folded(self, messages: Sequence[Message]) -> tuple[list[Message], Quoted]:
        """Joins replies and results into one message. One that ends with results is unfinished."""
        folded: list[Message] = []
        for is_ours, group in itertools.groupby(messages, _is_of_the_model):
            if not is_ours:
                folded += group
                continue
            text, names = "", list[str]()
            for message in group:
                if message["role"] == "tool":
                    text += self._inline([message["content"]], names)
                    del names[:1]
                else:
                    text += self._chat.quote(thinking.spoken(message["content"]))
                    names = [call.name for call in self.parse(message["content"], closed=True)]
            folded.append({"role": "assistant", "content": Quoted(text)})
        if messages and messages[-1]["role"] == "tool":
            return folded[:-1], folded[-1]["content"]
        return folded, Quoted("")


def native_protocol(chat: Chat, tools: Sequence[ToolSchema]) -> JsonProtocol:
    """It raises if the model's template has a form of calls that we cannot read."""
    return (InlineProtocol if _form_of(chat) is GemmaCalls else JsonProtocol)(chat, tools)


def knows_tools(chat: Chat) -> bool:
    """Whether the model's template shows the tools that it is given."""
    return _PROBE_TOOL.name in chat.with_tools([_offered(_PROBE_TOOL)]).render([_QUESTION])


def _offered(tool: ToolSchema) -> dict[str, Any]:
    """As chat templates expect a tool."""
    return {"type": "function", "function": tool._asdict()}


def _is_of_the_model(message: Message) -> bool:
    return message["role"] in ("assistant", "tool")


def _form_of(chat: Chat) -> type[CallForm]:
    if not knows_tools(chat):
        return CallForm
    call = {"id": "000000000", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    text = chat.with_tools([_offered(_PROBE_TOOL)]).render([_QUESTION, reply])
    for pattern, form in _FORMS.items():
        if re.search(pattern, text):
            return form
    if _PROBE not in text:
        return CallForm
    start = max(text.index(_PROBE) - 30, 0)
    raise UsageError(
        "`protocol=json` reads the calls of Hermes, Qwen, Llama 3, Granite 3, OLMo 3 and Gemma 4, "
        f"and this model's template writes {text[start : start + 80]!r}. Use `protocol=tags`."
    )
