"""A model's chat template and stop tokens."""

import copy
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.text import thinking
from agentrl_jax.text.templates import TEMPLATE_FILES, compile_template, read_templates
from agentrl_jax.text.tokenizer import Tokenizer, load_tokenizer, pattern_of

Message = Mapping[str, Any]  # With the keys "role" and "content".
# The files of a Hugging Face folder that describe its text side.
TEXT_FILES = (
    *TEMPLATE_FILES.values(),
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
# Two of Unicode's noncharacters, which are reserved for a program's own use.
_QUOTE = "\ufdd0"
_REPLY = "\ufdd1"
_OUR_VARIABLES = ("messages", "tools", "add_generation_prompt")
_EXCHANGE = ({"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY})
_PROBE = "probe_text"
_MARK = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")  # As in <|user|> and [/INST].
_POLICY_TAGS = ("think", "answer", "tool_call", "function_calls")
_POLICY_MARKS = frozenset(["<|tool_call|>", "<|tool_call>", "<tool_call|>", '<|"|>'])  # Of calls.
AWAITS_RESULTS = "<|tool_response>"  # Gemma 4 ends its calls with it.
_CHANNEL = {thinking.OPEN: "<|channel>thought\n", thinking.CLOSE: "<channel|>"}  # Gemma 4's.
_RESULT_TAGS = ("result", "information", "tool_response")
_LONGEST_LEAD = 32  # In tokens.


class Quoted(str):
    """Text in which only what we wrote ourselves can become a control token."""


class Chat:
    """Turns messages into token ids. Control tokens come from the template, never from a message.

    The control tokens are the special ones, and any others with which the template frames
    messages. The tags that a policy writes, such as `<think>`, are never among them, even if the
    tokenizer calls them special. A tool's result can spell neither kind.

    Attributes:
      tokenizer: the model's.
      end_of_turn: the token with which the template closes an assistant message.
      eos_ids: all tokens that end a reply.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str,
        eos_ids: Sequence[int],
        variables: Mapping[str, Any] | None = None,
        tool_template: str | None = None,
    ):
        self.tokenizer = tokenizer
        self._source = template
        self._tool_source = tool_template or template
        self._template = compile_template(template)
        self._variables = variables or {}
        exchange = self.render(_EXCHANGE)
        closing = pattern_of(frozenset(tokenizer.special)).search(exchange.partition(_REPLY)[2])
        if not closing and not eos_ids:
            raise UsageError("The model names no end token: set eos_token_id in its config.json.")
        self.end_of_turn = tokenizer.special[closing[1]] if closing else eos_ids[0]
        self._end_of_calls = tokenizer.special.get(AWAITS_RESULTS, self.end_of_turn)
        self.eos_ids = tuple(dict.fromkeys([*eos_ids, self.end_of_turn, self._end_of_calls]))
        self._thinking = _CHANNEL if _CHANNEL[thinking.CLOSE] in tokenizer.special else {}

        marks = set(_MARK.findall(self._source + self._tool_source + exchange))
        self._controls = frozenset([*tokenizer.special, *filter(self._is_one_token, marks)])
        self._not_in_results = pattern_of(self._controls | _pairs([*_POLICY_TAGS, *_RESULT_TAGS]))
        self._hidden_ids = frozenset(tokenizer.special.values())
        of_thinking = {text.removesuffix("thought\n") for text in self._thinking.values()}
        self._allow(_pairs(_POLICY_TAGS) | _POLICY_MARKS | of_thinking)

    @classmethod
    def load(cls, folder: Path, base: Path | None = None) -> "Chat":
        """Reads a Hugging Face folder. An adapter's also has the end tokens of its `base`."""
        tokenizer = load_tokenizer(folder)
        config = _read_json(folder / "tokenizer_config.json")
        templates = read_templates(folder, config)
        variables = _token_spellings(_read_json(folder / "special_tokens_map.json") | config)
        eos_ids = _read_eos_ids(folder) or _read_eos_ids(base or folder)
        return cls(tokenizer, templates["default"], eos_ids, variables, templates.get("tool_use"))

    @property
    def token_ids(self) -> dict[str, Any]:
        """As a `config.json` names them."""
        special = self.tokenizer.special
        return {
            "bos_token_id": special.get(self._variables.get("bos_token", "")),
            "pad_token_id": special.get(self._variables.get("pad_token", "")),
            "eos_token_id": list(self.eos_ids) if len(self.eos_ids) > 1 else self.eos_ids[0],
        }

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Chat":
        """The same chat with more variables for its template, such as `enable_thinking`."""
        sources = f"{self._source} {self._tool_source}"
        for name in arguments:
            if name in _OUR_VARIABLES or not re.search(rf"\b{re.escape(name)}\b", sources):
                raise UsageError(f"`chat_template_args`: the model's template takes no {name!r}.")
        variables = {**self._variables, **arguments}
        return Chat(self.tokenizer, self._source, self.eos_ids, variables, self._tool_source)

    def with_tags(self, names: Iterable[str]) -> "Chat":
        """The same chat for a policy that also writes the tags with these names."""
        chat = copy.copy(self)
        chat._allow(_pairs(names))
        return chat

    def with_tools(self, tools: Sequence[Mapping]) -> "Chat":
        """The same chat, with `tools` for its template, or for the one that it keeps for tools."""
        chat = copy.copy(self)
        chat._template = compile_template(self._tool_source)
        chat._variables = {**self._variables, "tools": self._all_quoted(tools)}
        return chat

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, up to where the assistant's next message begins."""
        return self.encode(Quoted(self.render(self._safe(messages), add_generation_prompt=True)))

    def follow_up(self, messages: Sequence[Message], *, closed: bool) -> list[int]:
        """What to append after a reply so that `messages` follow and the next reply can begin.

        The history is not rendered again: templates rewrite it, and tokenizers merge differently.

        Args:
          messages: those between the two replies.
          closed: whether the reply ended with an end token. If not, one is added.
        """
        ids = self.encode(Quoted(self._after_reply(self._safe(messages))))
        if closed and self.end_of_turn in ids:
            return ids[ids.index(self.end_of_turn) + 1 :]
        return ids

    def end_of(self, reply: str) -> int:
        """The token with which the model ends this reply."""
        return self._end_of_calls if reply.endswith("<tool_call|>") else self.end_of_turn

    def shows(self, role: str, *, first: bool = False) -> bool:
        """Whether the template renders a message of this role after a reply, or else `first`."""
        message = {"role": role, "content": _PROBE}
        try:
            text = self.render([message, _EXCHANGE[0]]) if first else self._after_reply([message])
        except UsageError:
            return False
        return _PROBE in text

    def lead(self, given: Sequence[int]) -> str:
        """The thinking tags with which the tokens `given` begin the reply that follows them."""
        return thinking.lead_of(self._as_text(list(given[-_LONGEST_LEAD:])))

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = False) -> str:
        """The template's text, in which a message could spell a control token."""
        variables = {"tools": None, "documents": None, **self._variables}
        try:
            return self._template.render(
                messages=list(messages), add_generation_prompt=add_generation_prompt, **variables
            )
        except Exception as error:  # A template can fail as any Python expression can.
            raise UsageError(f"The chat template refused the messages: {error}") from error

    def quote(self, text: str) -> Quoted:
        """Marks off the spellings of control tokens, for `encode` to keep as text."""
        return _quote(text, pattern_of(self._controls))

    def quote_result(self, text: str) -> Quoted:
        """Like `quote`, but it also marks off the tags of thinking, answers, calls and results."""
        return _quote(text, self._not_in_results)

    def encode(self, text: str) -> list[int]:
        """The tokens of text that is `Quoted`, or else of text that a policy could write."""
        if not isinstance(text, Quoted):
            for tag, spelling in self._thinking.items():
                text = text.replace(tag, spelling)
        ids = []
        for index, part in enumerate(self.quote(text).split(_QUOTE)):
            is_marked_off = index % 2 == 1
            ids += self.tokenizer.encode(part, special=not is_marked_off)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """A policy's text: with its tags, and without any other special token."""
        shown = [token for token in ids if token not in self._hidden_ids]
        return self._as_text(shown)

    def _as_text(self, ids: Sequence[int]) -> str:
        """With thinking in the usual tags, whatever the model's own are."""
        text = self.tokenizer.decode(ids, special=True)
        for tag, spelling in self._thinking.items():
            text = text.replace(spelling, tag)
        return text

    def _allow(self, spellings: Iterable[str]) -> None:
        special = self.tokenizer.special
        tags = {tag for tag in spellings if special.get(tag) not in self.eos_ids}
        self._controls -= tags
        self._hidden_ids -= {special[tag] for tag in tags if tag in special}

    def _is_one_token(self, text: str) -> bool:
        ids = self.tokenizer.encode(text, special=True)  # They may begin with a space's.
        return any(self.tokenizer.decode([token], special=True).strip() == text for token in ids)

    def _after_reply(self, messages: Sequence[Message]) -> str:
        text = self.render([*_EXCHANGE, *messages], add_generation_prompt=bool(messages))
        return text.partition(_REPLY)[2]

    def _safe(self, messages: Sequence[Message]) -> list[Message]:
        safe = []
        for message in messages:
            if message["role"] == "tool":
                message = {**message, "content": self.quote_result(message["content"])}
            safe.append(self._all_quoted(message))
        return safe

    def _all_quoted(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.quote(value)
        if isinstance(value, Mapping):
            return {self._all_quoted(key): self._all_quoted(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._all_quoted(item) for item in value]
        return value


def _pairs(names: Iterable[str]) -> frozenset[str]:
    return frozenset(tag for name in names for tag in (f"<{name}>", f"</{name}>"))


def _quote(text: str, spellings: re.Pattern[str]) -> Quoted:
    """Marks off the first character of each spelling. In two pieces, it cannot match its token."""
    if isinstance(text, Quoted):
        return text

    def split(match: re.Match[str]) -> str:
        return f"{_QUOTE}{match[0][0]}{_QUOTE}{spellings.sub(split, match[0][1:])}"

    return Quoted(spellings.sub(split, text.replace(_QUOTE, "\ufffd")))


def _token_spellings(config: Mapping[str, Any]) -> dict[str, str]:
    """Such as `bos_token`, which templates read as variables."""
    spellings = {}
    for name, token in config.items():
        if name.endswith("_token") and isinstance(token, str | dict):
            spellings[name] = token["content"] if isinstance(token, dict) else token
    return spellings


def _read_eos_ids(folder: Path) -> list[int]:
    eos_ids = []
    for name in ("generation_config.json", "config.json"):
        ids = _read_json(folder / name).get("eos_token_id")
        if isinstance(ids, int):
            eos_ids.append(ids)
        elif ids:
            eos_ids.extend(ids)
    return eos_ids


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
