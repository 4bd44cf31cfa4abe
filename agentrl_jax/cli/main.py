"""The `agentrl` command."""

import importlib
import sys
import traceback
from collections.abc import Sequence

from agentrl_jax import __version__
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import unread_settings_warn
from agentrl_jax.cli import naming, process
from agentrl_jax.cli.help import COMMANDS, of_all_commands
from agentrl_jax.parallel.preemption import Preempted
from agentrl_jax.runs.folder import to_json


def main(arguments: Sequence[str] | None = None) -> None:
    """Progress goes to stderr, and the result to stdout as JSON. A user's mistake exits with 2."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("--help", "-h", "help"):
        print(of_all_commands())
        return
    if command == "--version":
        print(__version__)
        return
    try:
        if command not in COMMANDS:
            raise UsageError(f"{command!r} is no command. Use one of {', '.join(COMMANDS)}.")
        process.prepare()
        module = importlib.import_module(f"agentrl_jax.cli.{command}")
        with unread_settings_warn():
            print(to_json(module.run(rest)))
    except UsageError as error:
        print(f"agentrl: {naming.with_flags(str(error))}", file=sys.stderr)
        process.fail(2)
    except KeyboardInterrupt:
        print("agentrl: interrupted.", file=sys.stderr)
        process.fail(130)
    except Preempted as stop:
        print(f"agentrl: stopped by SIGTERM. {stop}", file=sys.stderr)
        sys.exit(143)
    except Exception:
        if not process.has_joined_hosts():
            raise
        traceback.print_exc()
        process.fail(1)
