"""The model card of an export."""

import json
import os
import re
from typing import Any

from agentrl_jax.runs.folder import RunFolder

_PRIVATE = ("run_dir", "mcp", "retriever_url", "judge_url", "judge_cache", "env_args")
_PATH = re.compile(r"(?:^|(?<=,))(?:/|gs://)[^,]*/")


def recorded_flags(run: RunFolder) -> dict[str, str]:
    """As they are written in `config.flags`."""
    lines = (line[2:] for line in run.flags.read_text().split("\n") if line.startswith("--"))
    return dict(line.partition("=")[::2] for line in lines)


def model_card(source: tuple[RunFolder, int] | None, *, adapter: bool) -> str:
    """It may be published, so it names no server, and no file's folder."""
    front = ["---", f"library_name: {'peft' if adapter else 'transformers'}", "tags: [agentrl_jax]"]
    if not source:
        return "\n".join([*front, "---", "", "Converted by agentrl_jax, without training.", ""])
    run, step = source
    given = recorded_flags(run)
    flags = {name: _PATH.sub("", value) for name, value in given.items() if name not in _PRIVATE}
    if not os.path.isabs(given["model"]) and "://" not in given["model"]:
        front.append(f"base_model: {json.dumps(given['model'])}")
    record = next((record for record in run.read_metrics() if record["step"] == step), {})
    facts = {
        "base_model": flags["model"],
        "method": flags.get("method", "supervised"),
        "step": step,
    }
    lines = [*front, "---", "", "# A policy trained with agentrl_jax", "", _block(facts)]
    lines += [
        "It keeps its base model's licence. If there is an `agent.json`, that has the prompt,"
    ]
    lines += ["tools and protocol that the policy expects.", "", "## Scores", ""]
    if "eval_n" in record:
        names = "n", "em", "f1", "reward"
        parts = {"all": {name: record[f"eval_{name}"] for name in names}} | record["eval_by_source"]
        scores = {source: {name: part[name] for name in names} for source, part in parts.items()}
        lines += ["Greedy, on the run's evaluation tasks:", "", _block(scores)]
    else:
        last: dict[str, Any] = {
            name: record[name] for name in ("reward", "em", "loss") if name in record
        }
        lines += ["This step was not evaluated. On its own training batch:", "", _block(last)]
    return "\n".join([*lines, "## Flags", "", *(f"    --{k}={v}" for k, v in flags.items()), ""])


def _block(values: dict[str, Any]) -> str:
    """Indented JSON, in which no name can become Markdown."""
    return "".join(
        f"    {json.dumps(name)}: {json.dumps(value)}\n" for name, value in values.items()
    )
