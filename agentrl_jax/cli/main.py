"""The `agentrl` command."""

import importlib
import sys
import traceback
from collections.abc import Sequence

from agentrl_jax import __version__
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import unread_settings_warn
from agentrl_jax.cli import naming, process
from agentrl_jax.parallel.preemption import Preempted
from agentrl_jax.runs.folder import to_json

COMMANDS = {
    "quickstart": "Warm-start a tiny model, train it with AT²PO and export it, all offline.",
    "sft": "Supervised training, on conversations or on an environment's demonstrations.",
    "train": "Reinforcement learning. Run it again on the same --run_dir to resume.",
    "methods": "List the presets of --method, with their flags.",
    "eval": "Score a model on tasks.",
    "export": "Write a model as a Hugging Face folder.",
    "report": "Write runs or a study as one HTML file: curves, warnings, trees and tables.",
    "study": "Train and test flag files × seeds, and compare them. Run it again to resume.",
    "chat": "Ask an agent questions, and watch its turns and tool calls.",
    "inspect": "Show how a data FILE is read and, with --model and --env, the prompt.",
    "prepare": "Download the paper's seven benchmarks, and split them.",
    "index": "Build a search index on disk. Run it again to resume.",
    "retriever": "Serve an index over Search-R1's protocol.",
    "plan": "Say whether a training recipe fits a TPU slice or some GPUs, without them.",
    "bench": "Time the rollout and the update on a fixed workload.",
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Progress goes to stderr, and the result to stdout as JSON. A user's mistake exits with 2."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("--help", "-h", "help"):
        lines = [f"  {name:12}{summary}" for name, summary in COMMANDS.items()]
        print("usage: agentrl COMMAND [--help] [--flag=value ...]", "", *lines, sep="\n")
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
