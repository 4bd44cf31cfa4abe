"""The model card of an export."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from agentrl_jax.runs import settings
from agentrl_jax.runs.folder import RunFolder

_PRIVATE = (
    *("run_dir", "mcp", "retriever_url", "judge_url", "judge_cache"),
    *("env_args", "agent_command", "roles"),
)
_FOLDER = re.compile(r"(?:^|(?<=,))(?:/|gs://)[^,]*/")
_EVALUATION_SCORES = ("n", "em", "f1", "reward")
_TRAINING_SCORES = ("reward", "em", "loss")


def recorded_flags(run: RunFolder) -> dict[str, str]:
    """As they are written in `config.flags`. The weights of a run that has lost it still export."""
    return settings.read_as_text(run.read_flags()) if run.flags.exists() else {}


def base_model_of(run: RunFolder) -> str | None:
    """The model that the run began with, unless that had no name."""
    name = settings.unquoted(recorded_flags(run).get("model", settings.IN_PYTHON))
    return None if name == settings.IN_PYTHON else name


def model_card(
    source: tuple[RunFolder, int] | None, *, adapter: bool, base: str | None = None
) -> str:
    """Of a run's step. It may be published, so it names no server, and no file's folder.

    `base` is that of an adapter which the run continued.
    """
    header = [f"library_name: {'peft' if adapter else 'transformers'}", "tags: [agentrl_jax]"]
    if not source:
        body = ["Converted by agentrl_jax, without training."]
        return "\n".join(["---", *header, "---", "", *body, ""])
    run, step = source
    base = base or base_model_of(run)
    if base and not os.path.isabs(base) and "://" not in base:
        header.append(f"base_model: {json.dumps(base)}")
    public = {
        name: _FOLDER.sub("", value)
        for name, value in recorded_flags(run).items()
        if name not in _PRIVATE
    }
    facts = {
        "base_model": base and _FOLDER.sub("", base),
        "method": _method(run, public),
        "step": step,
    }
    body = [
        "# A policy trained with agentrl_jax",
        "",
        _block(facts),
        "It keeps its base model's licence. If there is an `agent.json`, that has the prompt,",
        "tools and protocol that the policy expects.",
        "",
        "## Scores",
        "",
        *_scores(run, step),
        "## Flags",
        "",
        *(f"    --{name}={value}" for name, value in public.items()),
    ]
    return "\n".join(["---", *header, "---", "", *body, ""])


def merge_card(shares: Sequence[tuple[str, float]]) -> str:
    """Of a weighted sum of models, from their names and shares. It names no folder."""
    header = ["---", "library_name: transformers", "tags: [agentrl_jax, merge]", "---"]
    listed = [{"model": _public_name(name), "share": share} for name, share in shares]
    body = [
        "# Models merged with agentrl_jax",
        "",
        "The weights are this sum, and keep the licences of its parts.",
        "",
        *(f"    {json.dumps(part)}" for part in listed),
    ]
    return "\n".join([*header, "", *body, ""])


def _public_name(name: str) -> str:
    return (
        os.path.basename(os.path.abspath(name)) if os.path.exists(name) or "://" in name else name
    )


def _method(run: RunFolder, flags: dict[str, str]) -> str:
    if run.command() == "sft":
        objective = flags.get("objective", "likelihood")
        return objective if objective in ("dpo", "kto") else "supervised"
    if not flags:
        return "unknown"
    method = flags.get("method", settings.IN_PYTHON)
    return "its own, written in Python" if method == settings.IN_PYTHON else method


def _scores(run: RunFolder, step: int) -> list[str]:
    record = next((record for record in run.read_metrics() if record["step"] == step), {})
    if "eval_n" not in record:
        scores = {name: record[name] for name in _TRAINING_SCORES if name in record}
        return ["This step was not evaluated. On its own training batch:", "", _block(scores)]
    scores = {"all": {name: record.get(f"eval_{name}") for name in _EVALUATION_SCORES}}
    for source, of_source in record.get("eval_by_source", {}).items():
        scores[source] = {name: of_source[name] for name in _EVALUATION_SCORES}
    return ["Greedy, on the run's evaluation tasks:", "", _block(scores)]


def _block(values: dict[str, Any]) -> str:
    """Indented JSON, in which no name can become Markdown."""
    lines = [f"    {json.dumps(name)}: {json.dumps(value)}\n" for name, value in values.items()]
    return "".join(lines)
