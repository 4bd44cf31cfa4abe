"""Writes the reference of flags and of Python names from the code. `make docs` runs it."""

import importlib
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.cli.help import COMMANDS, COMMON, Entry
from agentrl_jax.learner.minibatch import MicroBatch
from agentrl_jax.methods.stages.stage import Context
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.runs.settings import as_argument
from agentrl_jax.tree.tree import Tree

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- `make docs` writes this page from the code. Do not edit it. -->"
MODULES = ("", ".envs", ".estimators", ".testing", ".client")
RECEIVED = (Rollout, Tree, Context, MicroBatch)
# The methods and properties that are meant for users. Any others may change.
MEMBERS = {
    "Agent": "ask",
    "Batch": "trees with_rollouts with_trees with_metrics with_column",
    "Context": "states prompt_states",
    "Episode": "texts",
    "Expert": "ask_all",
    "Learner": "init pack score update logprobs gradient apply",
    "MicroBatch": "with_column",
    "MiniBatch": "with_column",
    "Model": "weights",
    "Predictor": "init predict fit",
    "Rollout": "start_at with_prompt_of",
    "Run": "restore save log",
    "Sampler": "grow",
    "Stage": "name init apply around_growing around_updates observe check frozen_models",
    "Tasks": "batch at all",
    "TextStore": "init add entries nearest with_entries",
    "TrainState": "policy",
    "Tree": "leaves paths contexts turns sampled_counts span at_sampled",
    "World": "reset step",
}
# Users get these from a function, or subclass them, so their constructors are not shown.
NOT_CONSTRUCTED = {"Batch", "MiniBatch", "Model", "Stage", "Tasks", "TrainState", "World"}


def pages() -> dict[Path, str]:
    return {REFERENCE / "flags.md": flags_page(), REFERENCE / "python.md": python_page()}


def flags_page() -> str:
    commands = ["train", *(name for name in COMMANDS if name != "train")]
    blocks = [
        NOTICE,
        "# Flags",
        "`agentrl COMMAND --help` prints the same text. Each flag is shown with its default, if it "
        "has one. A flag that is true or false can also be written as `--NAME` or `--noNAME`. "
        "`--flagfile=FILE` reads more flags from a file, one per line.",
        " · ".join(f"[{name}](#agentrl-{name})" for name in commands),
    ]
    of_train = [entry for entries in _sections("train").values() for entry in entries]
    for command in commands:
        blocks += [f"## agentrl {command}", _with_code_flags(COMMANDS[command])]
        shared = []
        for heading, entries in _sections(command).items():
            if command != "train" and heading != COMMON:
                shared += [entry for entry in entries if entry in of_train]
                entries = [entry for entry in entries if entry not in of_train]
            if entries:
                blocks += [f"### {heading}", _flag_table(entries)]
        if shared:
            names = ", ".join(f"`--{entry.name}`" for entry in shared)
            blocks.append(f"It also takes these flags of [`train`](#agentrl-train): {names}.")
    return "\n\n".join(blocks) + "\n"


def python_page() -> str:
    blocks = [
        NOTICE,
        "# Python names",
        "These are all the public names. Anything that is not on this page is private, and may "
        "change. The [Python tutorial](../tutorial/python.md) shows how they fit together.",
        "Shapes use these letters: N for the node slots of a tree, T for its tokens, R for rows, "
        "W for the width of a row, L for the tokens of a packed sequence, and M for its entries.",
    ]
    for suffix in MODULES:
        module = importlib.import_module(f"agentrl_jax{suffix}")
        names = sorted(module.__all__, key=str.lower)
        blocks.append(f"## {module.__name__}")
        blocks.append(" · ".join(f"[`{name}`](#{name.lower()})" for name in names))
        for name in names:
            if suffix or name != "Environment":  # It is described with the rest of `envs`.
                item = getattr(module, name)
                blocks += _described(name, item, with_signature=name not in NOT_CONSTRUCTED)
    blocks.append("## Objects that you receive")
    blocks.append("You do not import these types, but batches, stages and mini-batches hold them.")
    for kind in RECEIVED:
        blocks += _described(kind.__name__, kind, with_signature=False)
    return "\n\n".join(blocks) + "\n"


def _sections(command: str) -> dict[str, list[Entry]]:
    return importlib.import_module(f"agentrl_jax.cli.{command}").FLAGS.sections()


def _flag_table(entries: Sequence[Entry]) -> str:
    lines = ["| Flag | Meaning |", "|---|---|"]
    for name, default, description in entries:
        flag = f"--{name}" if default is None else as_argument(name, default)
        lines.append(f"| `{flag}` | {_with_code_flags(description)} |")
    return "\n".join(lines)


def _with_code_flags(text: str) -> str:
    return _escaped(re.sub(r"--\w+(=[\w-]+)?", r"`\g<0>`", text))


def _described(name: str, item: Any, *, with_signature: bool) -> list[str]:
    blocks = [f"### {name}"]
    if with_signature:
        blocks.append(_signature(name, item))
    blocks += _docstring(item)
    for member_name in MEMBERS.get(name, "").split():
        member = getattr(item, member_name)
        blocks.append(f"#### {name}.{member_name}")
        if inspect.isfunction(member):
            blocks.append(_signature(member_name, member))
        blocks += _docstring(member)
    return blocks


def _signature(name: str, function: Any) -> str:
    """As a block of code, without the annotations, whose text depends on the versions in use."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self":
            continue
        has_star = any(word.startswith("*") for word in words)
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            words.append("*")
        if callable(parameter.default) and parameter.default is not parameter.empty:
            words.append(f"{parameter.name}={parameter.default.__name__}")
        else:
            words.append(str(parameter.replace(annotation=parameter.empty)))
    line = f"{name}({', '.join(words)})"
    if len(line) > 100:
        line = f"{name}(\n" + "".join(f"    {word},\n" for word in words) + ")"
    return f"```text\n{line}\n```"


def _docstring(item: Any) -> list[str]:
    """Its paragraphs, in Markdown."""
    blocks = []
    for paragraph in (inspect.getdoc(item) or "").split("\n\n"):
        title, *lines = paragraph.split("\n")
        if title in ("Args:", "Attributes:"):
            blocks += [title.replace("Args", "Arguments"), _list(lines)]
        elif title in ("Returns:", "Raises:"):
            blocks.append(_escaped(" ".join([title, *map(str.strip, lines)])))
        elif title.startswith("    "):  # An equation or an example, which is code in Markdown too.
            blocks.append(paragraph)
        elif paragraph:
            blocks.append(_escaped(paragraph))
    return blocks


def _list(lines: Sequence[str]) -> str:
    """Lines of the form "name: text". Those under **keywords may be a list of their own."""
    items: list[str] = []
    is_under_keywords = False
    for line in lines:
        entry = re.fullmatch(r"( {2}| {4})([*\w]+(?:, \w+)*):(.*)", line)
        if entry and entry[1] == "  ":
            is_under_keywords = entry[2].startswith("**")
            items.append(f"- `{entry[2]}`:{entry[3]}")
        elif entry and is_under_keywords:
            items.append(f"  - `{entry[2]}`:{entry[3]}")
        else:
            items[-1] += f" {line.strip()}"
    return "\n".join(map(_escaped, items))


def _escaped(text: str) -> str:
    """Outside backticks, Markdown must not take *, < or | for its own."""
    parts = text.split("`")
    parts[::2] = [re.sub(r"[*<|]", r"\\\g<0>", part) for part in parts[::2]]
    return "`".join(parts)


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, encoding="utf-8")
