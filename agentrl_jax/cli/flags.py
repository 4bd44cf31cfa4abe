"""From absl flags to frozen configs, and back to a flag file."""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, Values, fields_of, kind_of
from agentrl_jax.cli import naming
from agentrl_jax.cli.main import COMMANDS
from agentrl_jax.runs.settings import as_argument, unquoted
from agentrl_jax.runs.settings import as_arguments as as_arguments

_DEFINERS: dict[Any, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}


class Flags:
    """A command's flags: one for each field of its groups. `defaults` replaces some of theirs.

    Arguments that are no flags are joined with commas into the flag that `positional` names.
    """

    def __init__(
        self, command: str, *groups: type[Options], positional: str | None = None, **defaults: Any
    ):
        self.command, self._positional = command, positional
        self._fields = fields_of(*groups)
        naming.add_flag_names(set(self._fields))
        self.defaults = {name: field.default for name, field in self._fields.items()} | defaults

    def given(self, arguments: Sequence[str]) -> Values:
        """The flags that `arguments` and their flag files set. `--help` prints and exits."""
        if {"--help", "-h"} & set(arguments):
            print(self.help())
            sys.exit(0)
        registry = flags.FlagValues()
        for name, field in self._fields.items():
            kind = kind_of(field)
            _DEFINERS[kind](name, None, field.metadata["help"], flag_values=registry)
        try:
            _, *stray = registry(["agentrl", *arguments])
        except (flags.Error, UnicodeError) as error:
            message = str(error).removeprefix("ERROR:: ").rstrip(".")
            raise UsageError(f"{message}. See `agentrl {self.command} --help`.") from None
        present = (name for name in self._fields if registry[name].present)
        values = {name: self._unquoted(name, registry[name].value) for name in present}
        if stray and self._positional:
            return values | {self._positional: ",".join(stray)}
        if stray:
            raise UsageError(f"{stray[0]!r} is no flag. Write --name=value.")
        return values

    def recorded(self, text: str, names: Collection[str] | None = None) -> Values:
        """The flags, or those among `names`, in the text of a run's `config.flags`."""
        lines = [line for line in text.split("\n") if line.startswith("--")]
        return self.given([x for x in lines if names is None or x[2:].partition("=")[0] in names])

    def _unquoted(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and value.startswith('"'):
            return unquoted(value)
        if self._fields[name].metadata["text"] and value.startswith("@"):
            try:
                return Path(value[1:]).expanduser().read_text("utf-8-sig").strip()
            except (OSError, UnicodeError) as error:
                raise UsageError(f"Cannot read --{name}={value}: {error}") from None
        return value

    def parse(self, arguments: Sequence[str]) -> Values:
        return self.defaults | self.given(arguments)

    def help(self) -> str:
        lines = [f"agentrl {self.command}: {COMMANDS[self.command]}", ""]
        for name, field in self._fields.items():
            default, choices = self.defaults[name], field.metadata["choices"]
            lines.append(f"  --{name}" if default is None else f"  {as_argument(name, default)}")
            listed = f" One of {', '.join(choices)}." if choices else ""
            lines.append(f"      {naming.with_flags(field.metadata['help'])}{listed}")
        return "\n".join(
            [*lines, "  --flagfile", "      Reads more flags from a file, one per line."]
        )
