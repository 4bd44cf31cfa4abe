"""Installs the peers, runs them in turn with agentrl_jax, and prints the comparison.

    make benchmark

It is for x86-64 Linux CPUs, and needs the machine to itself. The first round tries every setting of
every peer. Later rounds alternate between ours and the fastest of those.
"""

import argparse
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
OURS = "agentrl_jax"
INSTALLS = {
    "trl": ["-c", CHECKOUT / "constraints.txt", "torch", "trl", "accelerate", "datasets"],
    "tunix": ["-r", HERE / "tunix_requirements.txt"],
}
# What `agentrl` applies to itself: freed memory stays in the process, in huge pages.
ALLOCATOR = "hugetlb=1", "mmap_max=0", f"trim_threshold={2**36}", "arena_max=1"


class Contender(NamedTuple):
    """`warm_up` steps of each run are left out of its figures."""

    name: str
    command: list
    warm_up: int


def install(peer):
    """The Python of the peer's own environment."""
    python = (folder := CHECKOUT / f".venv-{peer}") / "bin/python"
    if not (folder / ".installed").exists():
        print(f"Installing {peer} in {folder}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *INSTALLS[peer]], check=True)
        (folder / ".installed").touch()
    return python


def contenders(workload, dtype):
    """Ours, then the peers. In `bfloat16` the peers keep no float32 weights; we always do."""
    bench = [sys.executable, "-m", OURS, "bench", f"--workload={workload}", f"--model={MODEL}"]
    if workload == "w2":
        flat = [install("trl"), HERE / "transformers_step.py", f"--dtype={dtype}"]
        ours = Contender(OURS, [*bench, "--steps=4", "--discard=2"], 2)
        return [ours, Contender(f"transformers {dtype}", flat, 0)]
    trl = [install("trl"), HERE / "trl_step.py", "--steps=3", "--micro-batch=4"]
    tunix = [install("tunix"), HERE / "tunix_step.py", "--steps=3", "--micro-batch=8"]
    mixed = [Contender("TRL mixed", [*trl, "--dtype=mixed"], 1)] * (dtype == "bfloat16")
    return [
        Contender(OURS, [*bench, "--steps=5", "--discard=2"], 2),
        Contender(f"TRL {dtype}", [*trl, f"--dtype={dtype}"], 1),
        Contender(f"TRL {dtype}, static cache", [*trl, f"--dtype={dtype}", "--cache=static"], 1),
        *mixed,
        Contender(f"Tunix {dtype}", [*tunix, f"--dtype={dtype}"], 1),
    ]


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


def main():
    from agentrl_jax.models.huggingface import find_folder

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=["w1", "w2"], default=["w1", "w2"])
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=2)
    args = parser.parse_args()
    native = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    entrants = {
        name: contenders(name, "bfloat16" if native else "float32") for name in args.workloads
    }
    find_folder(MODEL)  # Downloads it, since the contenders run offline.
    for workload in args.workloads:
        print(table(workload, compare(entrants[workload], args.rounds)), flush=True)


if __name__ == "__main__":
    main()
