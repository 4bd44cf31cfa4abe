"""Times steps of DPO or KTO on SmolLM2-135M-Instruct in agentrl_jax, and then in TRL.

    python experiments/benchmarks/preferences.py dpo --prompt-words=224 --reply-words=63

It installs TRL, and needs the machine to itself. Both sides train all weights in float32 with
AdamW, and meet each example once, so both score the reference in every step. A word is one token.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import ALLOCATOR, HERE, MODEL, install

WORDS = "the old river runs past a small town where people sell bread and talk about rain".split()  # noqa: SIM905


def records(args):
    rng = random.Random(0)

    def said(role, words):
        return [{"role": role, "content": " ".join(rng.choices(WORDS, k=words))}]

    for number in range(args.steps * args.batch):
        first, second = (said("assistant", args.reply_words) for _ in range(2))
        sides = {"chosen": first, "rejected": second}
        labelled = {"completion": first, "label": number % 2 == 0}
        prompt = said("user", args.prompt_words)
        yield {"prompt": prompt} | (sides if args.objective == "dpo" else labelled)


def output_of(command, **settings):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | settings
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout


def ours(args, data):
    flags = {"model": MODEL, "train_data": data, "run_dir": data.parent / "run", "dtype": "float32"}
    flags |= {"objective": args.objective, "steps": args.steps, "prompts_per_step": args.batch}
    output_of([sys.executable, "-m", "agentrl_jax", "sft", *(f"--{x}={flags[x]}" for x in flags)])
    lines = (flags["run_dir"] / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step_s"] for line in lines]


def theirs(args, data):
    sizes = [f"--steps={args.steps}", f"--batch={args.batch}"]
    command = [install("trl"), HERE / "trl_preferences.py", args.objective, data, *sizes]
    tunables = ":".join(f"glibc.malloc.{tunable}" for tunable in ALLOCATOR)
    return json.loads(output_of(command, GLIBC_TUNABLES=tunables))["step_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", choices=["dpo", "kto"])
    parser.add_argument("--prompt-words", type=int, default=224)
    parser.add_argument("--reply-words", type=int, default=63)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4, help="of which the first is left out")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "data.jsonl"
        data.write_text("".join(json.dumps(record) + "\n" for record in records(args)))
        seconds = {"agentrl_jax": ours(args, data)[1:], "trl": theirs(args, data)[1:]}
    lead = statistics.median(seconds["trl"]) / statistics.median(seconds["agentrl_jax"])
    rounded = {name: [round(x, 1) for x in steps] for name, steps in seconds.items()}
    print(json.dumps(rounded | {"lead": round(lead, 2)}))


if __name__ == "__main__":
    main()
