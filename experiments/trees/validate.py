"""Trains arms and scores them on the validation tasks, without ever seeing the test's.

    python experiments/trees/validate.py ARM.flags ... --learning_rates=5e-4 --seeds=100,101

Other flags go to `agentrl train`. All runs begin with the warm start in out/trees/warm_start.
"""

import argparse
import statistics
from pathlib import Path

from agentrl_jax.cli import eval as evaluate
from agentrl_jax.cli import process, train

HERE, OUT = Path("experiments/trees"), Path("out/trees")


def validated(arm, rate, seed, flags):
    """Sampled exact match after training, in percent."""
    run = OUT / "validation" / arm.stem / f"rate{rate}-seed{seed}"
    files = [f"--flagfile={file}" for file in (HERE / "training.flags", arm)]
    own = [f"--model={OUT}/warm_start", f"--learning_rate={rate}", f"--seed={seed}"]
    train.run([*files, *own, f"--run_dir={run}", "--steps=1000", *flags])
    scoring = ["--limit=400", "--temperature=1", "--deterministic", "--dtype=float32"]
    return 100 * evaluate.run([f"--model={run}", *scoring])["em"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="+", type=Path)
    parser.add_argument("--learning_rates", default="5e-4")
    parser.add_argument("--seeds", default="100,101,102")
    options, flags = parser.parse_known_args()
    process.prepare()
    for arm in options.arms:
        for rate in options.learning_rates.split(","):
            scores = [validated(arm, rate, seed, flags) for seed in options.seeds.split(",")]
            each = ", ".join(f"{score:.1f}" for score in scores)
            print(f"| {arm.stem} | {rate} | {statistics.fmean(scores):.1f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
