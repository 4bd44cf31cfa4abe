"""Trains presets on `lookup`, from the quick start's warm start, and prints a table.

    python experiments/presets/study.py [PRESET ...]

It runs the quick start first, whose export is the teacher. All is under `out/`, and it resumes.
"""

import contextlib
import io
import json
import statistics
import sys
from pathlib import Path

from agentrl_jax.cli import quickstart
from agentrl_jax.cli.main import main
from agentrl_jax.methods.presets import PRESETS
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.settings import as_arguments

START, OUT = Path("out/quickstart"), Path("out/presets")
WORLD = quickstart.WORLD | {"max_response_tokens": 160, "deterministic": True}
TRAINING = {"steps": 16, "prompts_per_step": 16, "learning_rate": 5e-4, "micro_batch_tokens": 768}
# Every tree has about eight paths, and schedules are shortened to fit the steps.
SIZES = {
    "at2po": {"chains": 4, "branches": 2},
    "arpo": {"chains": 4, "branches": 4},
    "aepo": {"chains": 1, "branches": 7},
    "tree_grpo": {"chains": 2, "branches": 3, "leaves_per_chain": 4},
    "tl_grpo": {"chains": 1},
    "murphy": {"chains": 4, "branches": 2},
    "dapo": {"length_buffer": 40},
    "open_agentrl": {"length_buffer": 80},
    "turn_ppo": {"critic_learning_rate": 5e-3},
    "steppo": {"critic_learning_rate": 5e-3},
    "scaling_inter": {"turn_caps": "2,3,4", "cap_steps": 3},
    "epo": {"corridor_steps": 16},
    "replay_arpo": {"limit": 64},  # So that tasks come again.
    "flow_grpo": {"max_response_tokens": 400, "model": OUT / "rebuilt"},
    "opd": {"teacher": START / "export"},
    "tcod": {"teacher": START / "export", "steps_per_turn": 2},
}


def agentrl(command, **flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([command, *as_arguments(flags)])
    return json.loads(output.getvalue())


def exact_match(model, **flags):
    """Sampled, on 512 held-out questions."""
    if not (file := OUT / f"{model.name}.json").exists():
        result = agentrl("eval", model=model, temperature=1, **WORLD | flags)
        file.write_text(json.dumps([result["em"], *result["intervals"]["em"]]))
    return "{:.2f} ({:.2f} to {:.2f})".format(*json.loads(file.read_text()))


def row(name):
    flags = WORLD | TRAINING | {"model": START / "warm_start", "chains": 8} | SIZES.get(name, {})
    own = {"max_response_tokens": flags["max_response_tokens"]}
    if PRESETS[name].get("rebuild_context"):  # The warm start has never seen such prompts.
        own, steps = own | {"rebuild_context": True}, {"steps": 200}
        start = {"model": START / "warm_start", "run_dir": flags["model"]}
        agentrl("sft", **WORLD | quickstart.WARM_START | own | steps | start)
    agentrl("train", method=name, run_dir=OUT / name, **flags)
    before, after = (exact_match(model, **own) for model in (flags["model"], OUT / name))
    records = RunFolder(OUT / name).read_metrics()
    warm = [record["step_s"] for record in records if not record["compiles"]]
    seconds, tokens = (
        statistics.median(warm),
        statistics.median(r["sampled_tokens"] for r in records),
    )
    return f"| `{name}` | {before[:4]} | {after} | {seconds:.2f} | {tokens:,.0f} |"


if __name__ == "__main__":
    OUT.mkdir(parents=True, exist_ok=True)
    if not (START / "export").exists():
        agentrl("quickstart")
    print("| Preset | Before | After | Step, s | Sampled tokens |\n|---|---|---|---|---|")
    for preset in sys.argv[1:] or list(PRESETS)[: list(PRESETS).index("rloo")]:  # See ../systems.
        print(row(preset), flush=True)
