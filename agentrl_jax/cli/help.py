"""The text of `--help`. The manual's reference of flags is made from the same sections."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.base.options import Options
from agentrl_jax.cli import naming
from agentrl_jax.runs.settings import as_argument

WIDTH = 80
COMMANDS_BY_HEADING = {
    "Train": {
        "quickstart": "Warm-start a tiny model, train it with AT²PO and export it, all offline.",
        "sft": "Train on conversations or demonstrations, or on preferences by DPO or KTO.",
        "train": "Train by reinforcement learning. Run it again on the same --run_dir to resume.",
        "collect": "Play tasks, and write the good episodes or pairs for `agentrl sft`.",
        "rounds": "Collect, fit and score in turn. Run the same command again to resume.",
        "study": "Train and test several flag files with several seeds, and compare them.",
        "methods": "List the presets of --method, with their flags.",
    },
    "Use what was trained": {
        "eval": "Score a model on tasks.",
        "chat": "Ask an agent questions, and watch its turns and tool calls.",
        "export": "Write a model as a Hugging Face folder.",
        "merge": "Write the weighted mean of several models as a Hugging Face folder.",
        "report": "Write runs or a study as one HTML file, with curves, trees and tables.",
    },
    "Prepare data and search": {
        "inspect": "Show how a data file is read and, with --model and --env, the prompt.",
        "prepare": "Download the paper's seven benchmarks, and split them.",
        "index": "Build a search index on disk. Run it again to resume.",
        "retriever": "Serve an index over Search-R1's protocol.",
    },
    "Size and time a run": {
        "plan": "Say whether a training recipe fits a TPU slice or some GPUs, without them.",
        "bench": "Time the rollout and the update on a fixed workload.",
    },
}
COMMANDS = {
    name: summary for group in COMMANDS_BY_HEADING.values() for name, summary in group.items()
}

COMMON = "Common flags"
FURTHER = "More flags of this command"
# The flags that come first. A command that is not here has so few that all of them do.
_COMMON_FLAGS = {
    "sft": "model env train_data objective run_dir steps prompts_per_step learning_rate "
    "lora_rank mesh",
    "collect": "model env train_data output prompts samples layout min_reward endpoint",
    "rounds": "model env train_data run_dir rounds prompts samples layout min_reward epochs "
    "learning_rate eval_data",
    "train": "model env train_data tools reward method run_dir steps prompts_per_step "
    "learning_rate eval_data eval_every lora_rank mesh",
    "study": "arms run_dir seeds token_budget model env train_data test_data",
    "eval": "model env eval_data limit samples temperature predictions",
    "chat": "model env tools endpoint temperature",
    "inspect": "eval_data train_data model env",
    "plan": "topology model mesh method prompts_per_step lora_rank",
    "bench": "workload model shape steps mesh",
}
# By the name of a group of settings, since importing them all would make every command slow.
# The groups that are not here belong to one command.
_HEADING_OF_GROUP = {
    "ModelOptions": "Model",
    "LoraOptions": "Model",
    "CheckpointOptions": "Model",
    "EndpointOptions": "Model",
    "RunOptions": "Run",
    "TrainOptions": "Run",
    "SftOptions": "Run",
    "TrackingOptions": "Run",
    "DataOptions": "Data",
    "ColumnOptions": "Data",
    "CurriculumOptions": "Data",
    "EnvOptions": "Environment and prompt",
    "SearchOptions": "Search",
    "SandboxOptions": "Model-written code",
    "JudgeOptions": "Judge",
    "Limits": "Limits of an episode",
    "Sampling": "Sampling",
    "GrowthOptions": "Method: trees",
    "CreditOptions": "Method: credit",
    "LossOptions": "Method: objective",
    "RewardOptions": "Method: reward shaping",
    "EditOptions": "Method: filters and replay",
    "ScheduleOptions": "Method: schedules",
    "PreferenceOptions": "Preferences",
    "ObjectiveOptions": "Preferences",
    "OptimizerOptions": "Optimiser",
    "LearnerOptions": "Memory and speed",
    "EngineOptions": "Memory and speed",
    "DeviceOptions": "Devices and hosts",
}


class Entry(NamedTuple):
    """One flag. Its `default` is None if it is unset."""

    name: str
    default: Any
    description: str


def sections(
    command: str, groups: Sequence[type[Options]], defaults: Mapping[str, Any]
) -> dict[str, list[Entry]]:
    """Each flag of a command once, by heading, with the common ones first."""
    entries, heading_of = {}, {}
    for group in groups:
        for field in dataclasses.fields(group):
            entries[field.name] = Entry(field.name, defaults[field.name], _description(field))
            heading_of[field.name] = _HEADING_OF_GROUP.get(group.__name__, FURTHER)

    common = _COMMON_FLAGS[command].split() if command in _COMMON_FLAGS else list(entries)
    by_heading = {COMMON: [entries.pop(name) for name in common]}
    for heading in (FURTHER, *_HEADING_OF_GROUP.values()):
        by_heading[heading] = [x for x in entries.values() if heading_of[x.name] == heading]
    return {heading: listed for heading, listed in by_heading.items() if listed}


def of_command(
    command: str, by_heading: Mapping[str, Sequence[Entry]], positional: str | None
) -> str:
    """What `agentrl COMMAND --help` prints. Plain arguments fill the flag `positional`."""
    arguments = f" [{positional.upper()} ...]" if positional else ""
    lines = [f"usage: agentrl {command}{arguments} [--flag=value ...]", ""]
    lines.append(_wrapped(COMMANDS[command]))
    for heading, entries in by_heading.items():
        lines += ["", f"{heading}:"]
        for name, default, description in entries:
            lines.append(f"  --{name}" if default is None else f"  {as_argument(name, default)}")
            lines.append(_wrapped(description, first="      "))
    if by_heading:
        footer = (
            "Each flag is shown with its default. A flag that is true or false can also be "
            "written as --NAME or --noNAME. With --flagfile=FILE, more flags are read from a "
            "file, one per line."
        )
        if any(heading.startswith("Method") for heading in by_heading):
            footer += " A --method has defaults of its own, which `agentrl methods` lists."
        lines += ["", _wrapped(footer)]
    return "\n".join(lines)


def of_all_commands() -> str:
    """What `agentrl --help` prints."""
    lines = ["usage: agentrl COMMAND [--flag=value ...]", ""]
    lines.append("Trains LLM agents with multi-turn, tool-using reinforcement learning.")
    for heading, commands in COMMANDS_BY_HEADING.items():
        lines += ["", f"{heading}:"]
        lines += [_wrapped(summary, first=f"  {name:12}") for name, summary in commands.items()]
    lines += ["", "Start with `agentrl quickstart`. `agentrl COMMAND --help` lists its flags."]
    return "\n".join(lines)


def _description(field: dataclasses.Field) -> str:
    description = naming.with_flags(field.metadata["help"])
    if choices := field.metadata["choices"]:
        description += f" One of {', '.join(choices)}."
    if field.metadata["text"]:
        description += " @FILE reads it from a file."
    return description


def _wrapped(text: str, first: str = "") -> str:
    """The text after `first`, with its further lines indented as far."""
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )
