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
_QUOTE, _REPLY = "\ufdd0", "\ufdd1"
_NAMED = ("bos_token", "pad_token")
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
        self._source, self._template = template, _compile(template)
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
        tokenizer, config = load_tokenizer(folder), _read_json(folder / "tokenizer_config.json")
        file = folder / "chat_template.jinja"
        template = file.read_text("utf-8") if file.exists() else config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not template:
            raise UsageError(f"{folder} has no chat template: add a chat_template.jinja to it.")
        variables = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in (_read_json(folder / "special_tokens_map.json") | config).items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        eos_ids: list[int] = []
        for name in ("generation_config.json", "config.json"):
            ids = _read_json(folder / name).get("eos_token_id")
            eos_ids += [ids] if isinstance(ids, int) else ids or []
        return cls(tokenizer, template, eos_ids, variables)

    @property
    def token_ids(self) -> dict[str, Any]:
        """As a `config.json` names them."""
        ids = {f"{n}_id": self.tokenizer.special.get(self._variables.get(n, "")) for n in _NAMED}
        return ids | {"eos_token_id": [*self.eos_ids] if self.eos_ids[1:] else self.eos_ids[0]}

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Chat":
        """The same chat with more variables for its template, such as `enable_thinking`."""
        for name in arguments:
            if name in _OUR_VARIABLES or not re.search(rf"\b{re.escape(name)}\b", self._source):
                raise UsageError(f"--chat_template_args: the model's template takes no {name!r}.")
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
        return ids[ids.index(self.end_of_turn) + 1 :] if closed and self.end_of_turn in ids else ids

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
        return [self._quoted(item) for item in value] if isinstance(value, list | tuple) else value

    def _encode(self, text: str) -> list[int]:
        parts = enumerate(text.split(_QUOTE))
        return [i for n, part in parts for i in self.tokenizer.encode(part, special=n % 2 == 0)]


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    """Compiles a template in Jinja's sandbox, with the helpers that transformers offers."""
    import jinja2.sandbox

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **kw: json.dumps(x, **{"ensure_ascii": False, **kw})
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
