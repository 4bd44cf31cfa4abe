"""Installs the peers, runs them in turn with agentrl_jax, and prints the comparison.

    make benchmark
    make benchmark OPTIONS='--workloads w3 --questions xquad.en.json'

It is for x86-64 Linux CPUs, and needs the machine to itself. The first round tries every setting of
every peer. Later rounds alternate between ours and the fastest of those.
"""

import argparse
import dataclasses
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OURS = "agentrl_jax"
PEERS = ("trl", "tunix", "transformers")
RECIPE = CHECKOUT / "experiments/smollm2_search"
OF_THE_STUDY = ("--arms=", "--warm_start=", "--run_dir=", "--seeds=", "--baseline=")
# Arguments of pip. The peer of w3 imports our environment, which needs those of the second line.
INSTALLS = {
    "trl": "-c constraints.txt torch trl accelerate datasets "
    "bm25s docstring_parser etils[epath] pydantic",
    "tunix": "-r experiments/benchmarks/tunix_requirements.txt",
}
PATH_SIZES = ("sampled_per_path", "tokens_per_path")
# Freed memory stays in the process, in huge pages. So it does in `agentrl`, up to its peak so far.
ALLOCATOR = "hugetlb=1", "mmap_max=0", f"trim_threshold={2**36}", "arena_max=1"


class Contender(NamedTuple):
    """`warm_up` steps of each run are left out of its figures."""

    name: str
    command: list
    warm_up: int


def install(peer):
    """The Python of the peer's own environment."""
    folder = (CHECKOUT / f".venv-{peer}").resolve()
    python, installed = folder / "bin/python", folder / ".installed"
    if not installed.exists() or installed.read_text() != INSTALLS[peer]:
        print(f"Installing {peer} in {folder}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [python, "-m", "pip", "install", "-q", *INSTALLS[peer].split()]
        subprocess.run(pip, cwd=CHECKOUT, check=True)
        installed.write_text(INSTALLS[peer])
    return python


def warm_start(questions):
    """The search recipe's `sft` run for a file of questions, and its export. Both are made once."""
    out = (CHECKOUT / "out/benchmark" / questions.name).resolve()
    data, run_dir, export = out / "data", out / "warm_start", out / "export"
    if export.exists():  # It is made last, and appears whole or not at all.
        return run_dir, export
    study = (RECIPE / "study.flags").read_text().splitlines()
    task = [line for line in study if line.startswith("--") and not line.startswith(OF_THE_STUDY)]
    files = [f"--corpus={data / 'corpus.jsonl'}", f"--train_data={data / 'train.jsonl'}"]
    sft = ["sft", f"--flagfile={RECIPE / 'sft.flags'}", *task, *files, f"--run_dir={run_dir}"]
    print(f"Making the warm start in {out}.", file=sys.stderr)
    for arguments in (
        [RECIPE / "split.py", questions, data],
        ["-m", OURS, *sft],
        ["-m", OURS, "export", f"--model={run_dir}", f"--output={export}"],
    ):
        if subprocess.run([sys.executable, *arguments], stdout=sys.stderr, check=False).returncode:
            sys.exit("The warm start failed.")
    return run_dir, export


def our_bench(workload, model, steps, warm_up):
    bench = [sys.executable, "-m", OURS, "bench", f"--workload={workload}", f"--model={model}"]
    return Contender(OURS, [*bench, f"--steps={steps}", f"--discard={warm_up}"], warm_up)


def w1_contenders(args, dtype):
    yield our_bench("w1", MODEL, steps=5, warm_up=2)
    if "trl" in args.peers:
        trl = [install("trl"), HERE / "trl_step.py", "--steps=3", "--micro-batch=4"]
        static = [*trl, f"--dtype={dtype}", "--cache=static"]
        yield Contender(f"TRL {dtype}", [*trl, f"--dtype={dtype}"], 1)
        yield Contender(f"TRL {dtype}, static cache", static, 1)
        if dtype == "bfloat16":
            yield Contender("TRL mixed", [*trl, "--dtype=mixed"], 1)
    if "tunix" in args.peers:
        tunix = [install("tunix"), HERE / "tunix_step.py", "--steps=3", "--micro-batch=8"]
        yield Contender(f"Tunix {dtype}", [*tunix, f"--dtype={dtype}"], 1)


def w2_contenders(args, dtype):
    yield our_bench("w2", MODEL, steps=4, warm_up=2)
    flat = [install("trl"), HERE / "transformers_step.py", f"--dtype={dtype}"]
    again = ["--without-cache"] if args.without_cache else []
    yield Contender(f"transformers {dtype}", [*flat, *again], 0)


def w3_contenders(args, dtype):
    """Both are timed on the questions of steps 4 and 5."""
    run_dir, export = warm_start(args.questions)
    yield our_bench("w3", run_dir, steps=5, warm_up=3)
    flat = [install("trl"), HERE / "search_step.py", f"--run={run_dir}", f"--model={export}"]
    steps = ["--first-step=4", "--steps=2"]
    yield Contender(f"transformers {dtype}", [*flat, *steps, f"--dtype={dtype}"], 0)


def random_contenders(shape, layers, args, dtype):
    """The workload w2, on random weights of a shape that is cut to so many layers."""
    from agentrl_jax.models.shapes import SHAPES

    bench = [sys.executable, "-m", OURS, "bench", "--workload=w2", "--steps=4", "--discard=2"]
    yield Contender(OURS, [*bench, f"--shape={shape}", f"--layers={layers}"], 2)
    config = dataclasses.replace(SHAPES[shape], num_hidden_layers=layers).to_hf(dtype)
    flat = [install("trl"), HERE / "transformers_step.py", f"--dtype={dtype}"]
    config |= {"bos_token_id": None, "eos_token_id": None}
    yield Contender(f"transformers {dtype}", [*flat, f"--config={json.dumps(config)}"], 0)


# For each workload, its peers and a function that yields ours and then them.
# In `bfloat16` the peers keep no float32 weights; we always do.
WORKLOADS = {
    "w1": (("trl", "tunix"), w1_contenders),
    "w2": (("transformers",), w2_contenders),
    "w3": (("transformers",), w3_contenders),
    "mixture": (("transformers",), functools.partial(random_contenders, GRANITE, 2)),
    "hybrid": (("transformers",), functools.partial(random_contenders, "small-hybrid", 4)),
}


def run(contender, cache):
    """The JSON of one run, with its warm steps as `warm`."""
    print(f"Running {contender.name}.", file=sys.stderr)
    settings = {"JAX_PLATFORMS": "cpu", "NO_GCE_CHECK": "true", "HF_HUB_OFFLINE": "1"}
    if contender.name == OURS:
        settings["JAX_COMPILATION_CACHE_DIR"] = cache
    else:
        settings["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{tunable}" for tunable in ALLOCATOR)
    done = subprocess.run(
        contender.command, env=os.environ | settings, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{contender.name} failed with status {done.returncode}.")
    result = json.loads(done.stdout.splitlines()[-1])
    print(json.dumps(result), file=sys.stderr)
    return result | {"warm": {k: v[contender.warm_up :] for k, v in result["per_step"].items()}}


def warm(runs, name="step_s"):
    return [seconds for result in runs for seconds in result["warm"][name]]


def fastest_peer(results):
    return min(results.keys() - {OURS}, key=lambda name: statistics.median(warm(results[name])))


def compare(entrants, rounds):
    """Each contender's runs. Our first has an empty compilation cache, and the others its cache."""
    with tempfile.TemporaryDirectory() as cache:
        results = {entrant.name: [run(entrant, cache)] for entrant in entrants}
        finalists = [each for each in entrants if each.name in (OURS, fastest_peer(results))]
        for entrant in finalists * (rounds - 1):
            results[entrant.name].append(run(entrant, cache))
    return results


def table(workload, results):
    header = "Step, s", "Range", "Steps", "Rollout, s", "Update, s", "Step 1 ends, s", "Peak, GiB"
    lines = [f"| `{workload}` | {' | '.join(header)} |", "|---" * (1 + len(header)) + "|"]
    for name, runs in results.items():
        steps = warm(runs)
        cells = (
            f"{statistics.median(steps):.1f}",
            f"{min(steps):.1f}–{max(steps):.1f}",
            str(len(steps)),
            *(f"{statistics.median(warm(runs, part)):.1f}" for part in ("rollout_s", "update_s")),
            ", ".join(str(result.get("first_step_end_s", "")) for result in runs).strip(", "),
            f"{max(result['peak_rss_gib'] for result in runs):.1f}",
        )
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", *ratios(results), ""])


def ratios(results):
    ours, peer = results[OURS], fastest_peer(results)
    step, theirs = (statistics.median(warm(results[name])) for name in (OURS, peer))
    yield f"A warm step is {theirs / step:.2f} times as fast as in {peer}."
    if "tokens_per_path" in ours[0]["warm"]:
        for name in (OURS, peer):
            sampled, total = (statistics.mean(warm(results[name], size)) for size in PATH_SIZES)
            yield f"In {name}, a path has {total:.0f} tokens, of which {sampled:.1f} are sampled."
    if "rollout_without_cache_s" in results[peer][0]:
        parts = (warm(results[peer], part) for part in ("rollout_without_cache_s", "update_s"))
        slower = sum(map(statistics.median, parts))
        yield f"If it prefills every turn anew, it takes {slower:.1f} s: {slower / step:.2f} times."
    if trl := {name: runs for name, runs in results.items() if name.startswith("TRL")}:
        start = min(result["first_step_end_s"] for runs in trl.values() for result in runs)
        for cache, result in zip(("cold", "warm"), ours, strict=False):
            share = result["first_step_end_s"] / start
            yield f"With a {cache} cache, step 1 ends after {share:.2f} of TRL's best time."
        masters = [r for name, runs in trl.items() for r in runs if "bfloat16" not in name]
        share = max(r["peak_rss_gib"] for r in ours) / min(r["peak_rss_gib"] for r in masters)
        yield f"Peak memory is {share:.2f} times that of TRL with float32 weights."


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["w1", "w2"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=2)
    parser.add_argument("--questions", type=Path, help="for w3: XQuAD's xquad.en.json")
    parser.add_argument(
        "--without-cache", action="store_true", help="also time w2's peer without its KV cache"
    )
    args = parser.parse_args(arguments)
    if "w3" in args.workloads and not (args.questions and args.questions.is_file()):
        parser.error("w3 needs --questions FILE, such as XQuAD's xquad.en.json")
    for workload in args.workloads:
        peers, _ = WORKLOADS[workload]
        if not set(peers) & set(args.peers):
            parser.error(f"{workload} needs {' or '.join(peers)} among --peers")
    return args


def main():
    from agentrl_jax.models.huggingface import find_folder

    args = parse_arguments()
    dtype = "bfloat16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "float32"
    entrants = {}
    for workload in args.workloads:
        _, contenders = WORKLOADS[workload]
        entrants[workload] = list(contenders(args, dtype))
    find_folder(MODEL)  # Downloads it, since the contenders run offline.
    for workload in args.workloads:
        print(table(workload, compare(entrants[workload], args.rounds)), flush=True)


if __name__ == "__main__":
    main()
