"""From a command's arguments to its settings."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, Values, defaults_of, fields_of, kind_of
from agentrl_jax.cli import help as help_text
from agentrl_jax.cli import naming
from agentrl_jax.runs.settings import unquoted

_DEFINERS: dict[Any, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}


class Flags:
    """A command's flags: one for each field of its groups of settings.

    Args:
      command: its name.
      *groups: of settings.
      positional: the flag that gets the arguments that are no flags, joined with commas.
      **defaults: those in which the command departs from its groups.
    """

    def __init__(
        self, command: str, *groups: type[Options], positional: str | None = None, **defaults: Any
    ):
        self.command = command
        self.positional = positional
        self.defaults = defaults_of(*groups) | defaults
        self._groups = groups
        self._fields = fields_of(*groups)
        naming.add_flag_names(set(self._fields))

    def given(self, arguments: Sequence[str]) -> Values:
        """The flags that `arguments` and their flag files set. `--help` prints and exits."""
        if "--help" in arguments or "-h" in arguments:
            print(help_text.of_command(self.command, self.sections(), self.positional))
            sys.exit(0)
        registry = flags.FlagValues()
        for name, field in self._fields.items():
            define = _DEFINERS[kind_of(field)]
            define(name, None, field.metadata["help"], flag_values=registry)
        try:
            _, *stray = registry(["agentrl", *arguments])
        except (flags.Error, UnicodeError) as error:
            message = str(error).removeprefix("ERROR:: ").rstrip(".")
            raise UsageError(f"{message}. See `agentrl {self.command} --help`.") from None

        present = [name for name in self._fields if registry[name].present]
        values = {name: self._meaning(name, registry[name].value) for name in present}
        if not stray:
            return values
        if not self.positional:
            raise UsageError(f"{stray[0]!r} is no flag. Write --name=value.")
        return values | {self.positional: ",".join(stray)}

    def parse(self, arguments: Sequence[str]) -> Values:
        """Every flag: as it is given, or else its default."""
        return self.defaults | self.given(arguments)

    def sections(self) -> dict[str, list[help_text.Entry]]:
        """The flags by heading, with the common ones first."""
        return help_text.sections(self.command, self._groups, self.defaults)

    def _meaning(self, name: str, value: Any) -> Any:
        """The text that a quoted value or an @FILE stands for. Other values stay as they are."""
        if isinstance(value, str) and value.startswith('"'):
            return unquoted(value)
        if self._fields[name].metadata["text"] and value.startswith("@"):
            try:
                return Path(value[1:]).expanduser().read_text("utf-8-sig").strip()
            except (OSError, UnicodeError) as error:
                raise UsageError(f"Cannot read --{name}={value}: {error}") from None
        return value
