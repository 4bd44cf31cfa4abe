"""A model's chat template and stop tokens."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from agentrl_jax.base.errors import UsageError
from agentrl_jax.text.tokenizer import Tokenizer, load_tokenizer, special_pattern

Message = Mapping[str, Any]  # With the keys "role" and "content".
# The files of a Hugging Face folder that describe its text side.
TEXT_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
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


class Chat:
    """Turns messages into token ids. Special tokens come from the template, never from a message.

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
    ):
        self.tokenizer = tokenizer
        self._source = template
        self._template = _compile(template)
        self._variables = variables or {}
        self._special = special_pattern(tokenizer)
        closing = self._special.search(self._after_reply([]))
        if not closing and not eos_ids:
            raise UsageError("The model names no end token: set eos_token_id in its config.json.")
        self.end_of_turn = tokenizer.special[closing[1]] if closing else eos_ids[0]
        self.eos_ids = tuple(dict.fromkeys([*eos_ids, self.end_of_turn]))

    @classmethod
    def load(cls, folder: Path) -> "Chat":
        """Reads a Hugging Face folder."""
        tokenizer = load_tokenizer(folder)
        config = _read_json(folder / "tokenizer_config.json")
        template = _read_template(folder, config)
        variables = _token_spellings(_read_json(folder / "special_tokens_map.json") | config)
        return cls(tokenizer, template, _read_eos_ids(folder), variables)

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
        for name in arguments:
            if name in _OUR_VARIABLES or not re.search(rf"\b{re.escape(name)}\b", self._source):
                raise UsageError(f"`chat_template_args`: the model's template takes no {name!r}.")
        return Chat(self.tokenizer, self._source, self.eos_ids, {**self._variables, **arguments})

    def prompt(self, messages: Sequence[Message], tools: Sequence[Mapping] = ()) -> list[int]:
        """The conversation so far, up to where the assistant's next message begins."""
        offered = {"tools": self._quoted(tools)} if tools else {}
        text = self.render(self._quoted(messages), add_generation_prompt=True, **offered)
        return self._encode(text)

    def follow_up(self, messages: Sequence[Message], *, closed: bool) -> list[int]:
        """What to append after a reply so that `messages` follow and the next reply can begin.

        The history is not rendered again: templates rewrite it, and tokenizers merge differently.

        Args:
          messages: those between the two replies.
          closed: whether the reply ended with an end token. If not, one is added.
        """
        ids = self._encode(self._after_reply(self._quoted(messages)))
        if closed and self.end_of_turn in ids:
            return ids[ids.index(self.end_of_turn) + 1 :]
        return ids

    def _after_reply(self, messages: Sequence[Message]) -> str:
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        text = self.render([*exchange, *messages], add_generation_prompt=bool(messages))
        return text.partition(_REPLY)[2]

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """The template's text, in which a message could spell a special token."""
        try:
            return self._template.render(messages=messages, **self._variables, **options)
        except Exception as error:  # A template can fail as any Python expression can.
            raise UsageError(f"The chat template refused the messages: {error}") from error

    def _quoted(self, value: Any) -> Any:
        """Marks off the spellings of special tokens, for `_encode` to keep as text."""
        if isinstance(value, str):
            return self._special.sub(rf"{_QUOTE}\1{_QUOTE}", value.replace(_QUOTE, "\ufffd"))
        if isinstance(value, Mapping):
            return {name: self._quoted(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._quoted(item) for item in value]
        return value

    def _encode(self, text: str) -> list[int]:
        ids = []
        for index, part in enumerate(text.split(_QUOTE)):
            is_quoted = index % 2 == 1
            ids += self.tokenizer.encode(part, special=not is_quoted)
        return ids


def _read_template(folder: Path, config: Mapping[str, Any]) -> str:
    file = folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else config.get("chat_template")
    if isinstance(template, list):
        by_name = {entry["name"]: entry["template"] for entry in template}
        template = by_name.get("default")
    if not template:
        raise UsageError(f"{folder} has no chat template: add a chat_template.jinja to it.")
    return template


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


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    """Compiles a template in Jinja's sandbox, with the helpers that transformers offers."""
    import jinja2.sandbox

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, *, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # `generation` blocks only mark text, so they become blocks that always run.
    template = re.sub(r"(\{%[-+]?\s*)generation(?=\s*[-+]?%\})", r"\1if true", template)
    template = re.sub(r"(\{%[-+]?\s*)endgeneration(?=\s*[-+]?%\})", r"\1endif", template)
    try:
        return environment.from_string(template)
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"Line {error.lineno} of the chat template: {error.message}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
