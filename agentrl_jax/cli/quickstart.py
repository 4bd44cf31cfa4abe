"""`agentrl quickstart`: the real commands, one after another, on a tiny model."""

import dataclasses
import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, option
from agentrl_jax.cli import eval as evaluate
from agentrl_jax.cli import export, sft, train
from agentrl_jax.cli.flags import Flags
from agentrl_jax.runs.drawing import draw_tree
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.settings import as_arguments
from agentrl_jax.training.tiny_policy import write_tiny_policy

_log = logging.getLogger(__name__)

# With the same limits and pool, evaluation and training share their compiled programs.
WORLD = {
    "env": "lookup",
    "dtype": "float32",
    "max_turns": 4,
    "max_turn_tokens": 16,
    "decode_slots": 32,
    "kv_tokens": 32768,
}
WARM_START = {
    "steps": 500,
    "prompts_per_step": 32,
    "learning_rate": 3e-3,
    "warmup_steps": 20,
    "micro_batch_tokens": 640,
    "save_every": 250,
}
# The published tree is 10 + 2 × 6, and its clip range suits a learning rate of 1e-6.
AT2PO = {
    "steps": 30,
    "prompts_per_step": 16,
    "mini_batch_prompts": 8,
    "chains": 4,
    "rounds": 2,
    "branches": 2,
    "clip_low": 0.2,
    "clip_high": 0.2,
    "learning_rate": 5e-4,
    "micro_batch_tokens": 768,
}


@dataclasses.dataclass(frozen=True)
class QuickstartOptions(Options):
    run_dir: str = option(
        "out/quickstart", "The folder to write to. If it holds a quick start, that resumes."
    )
    seed: int = option(
        0, "Decides the first weights, the questions, and what is sampled.", low=0, high=2**31 - 1
    )


FLAGS = Flags("quickstart", QuickstartOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    options, began = build(QuickstartOptions, FLAGS.parse(arguments)), time.perf_counter()
    if "://" in options.run_dir:
        raise UsageError(f"--run_dir={options.run_dir}: the quick start needs a local folder.")
    folder = RunFolder(options.run_dir)
    folder.check_usable("train")
    untrained, warm, final = (folder.path / name for name in ("untrained", "warm_start", "export"))
    if folder.command() and not warm.exists():
        raise UsageError(f"--run_dir={folder.path} holds another run. Choose a new folder.")
    common = WORLD | {"seed": options.seed}

    def call(command: Any, **flags: Any) -> dict[str, Any]:
        _log.info("\n$ agentrl %s %s", command.FLAGS.command, " ".join(as_arguments(flags)))
        return command.run(as_arguments(flags))

    def exact_match(model: object) -> float:
        em = call(evaluate, model=model, temperature=1, deterministic=True, **common)["em"]
        _log.info("Exact match on held-out questions, sampled: %.3f", em)
        return em

    if not (demonstrations := RunFolder(folder.path / "sft")).saved_steps():
        _log.info("Training a tokenizer, and drawing a decoder's weights, in %s.", untrained)
        try:
            write_tiny_policy(Path(untrained), options.seed)
        except OSError as error:
            raise UsageError(
                f"Cannot write to --run_dir={folder.path}: {error.strerror}."
            ) from None
    call(sft, model=untrained, run_dir=demonstrations.path, **common, **WARM_START)
    if not warm.exists():
        call(export, model=demonstrations.path, output=warm)
    before = exact_match(warm)
    call(train, model=warm, run_dir=folder.path, deterministic=True, **common, **AT2PO)
    if not final.exists():
        call(export, model=folder.path, output=final)
    after = exact_match(final)
    _log.info("\nA tree from training. H is a turn's entropy, and A its advantage.")
    _log.info("%s\n", draw_tree(_telling_tree(folder)))
    _log.info("Open %s for the curves and more trees.", folder.report)
    seconds = round(time.perf_counter() - began, 1)
    places = {"output": str(final), "report": str(folder.report)}
    return {"em_before": before, "em_after": after, **places, "seconds": seconds}


def _telling_tree(folder: RunFolder) -> dict[str, Any]:
    """The latest recorded tree whose paths earned different rewards, if there is one."""
    files = sorted(folder.trees.glob("*.json"), key=lambda path: int(path.stem), reverse=True)
    trees = [tree for path in files for tree in json.loads(path.read_bytes())]
    return max(trees, key=lambda tree: len({node["reward"] for node in tree["nodes"]} - {None}) > 1)
