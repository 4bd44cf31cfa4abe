"""Runs a method's check on a tiny model: with its mechanism and without, for several seeds."""

import argparse
import dataclasses
import itertools
import json
import random
import re
import statistics
import sys
from pathlib import Path

import jax
from toys import WORDS

import agentrl_jax as arl

OUT = Path("out/systems")
ENGINE = {"decode_slots": 64, "kv_tokens": 65536, "deterministic": True}
LIMITS = {"max_prompt_tokens": 48, "max_response_tokens": 200, "max_turn_tokens": 20}
RUN = {"micro_batch_tokens": 768, "tensorboard": False, "dtype": "float32", "mesh": "data=1"}
TRAINING = {"prompts_per_step": 16, "learning_rate": 1.5e-3, "log_trees": 1}
HELD_OUT = 256


def warm_start(name, env, *, steps, model=None, words=WORDS, examples=None, **limits):
    """A model that has imitated `examples`, or else the demonstrations. All seeds share it."""
    folder = OUT / "models" / name
    if not (folder / "export").exists():
        if not model and not (folder / "untrained").exists():
            arl.testing.tiny_model(folder / "untrained", words)
        arl.supervise(
            model or folder / "untrained",
            env,
            write_records(folder / "examples.jsonl", examples) if examples else None,
            run_dir=folder / "run",
            steps=steps,
            prompts_per_step=32,
            learning_rate=3e-3,
            warmup_steps=20,
            save_every=steps,
            **LIMITS | RUN | {"max_turns": 8} | limits,
        )
        arl.export(folder / "run", folder / "export")
    return folder / "export"


def warm_start_on(name, converse, *, steps, words=WORDS):
    """The same on conversations. `converse(rng)` gives a user's texts and the replies, in turn."""
    rng = random.Random(name)
    examples = ({"messages": in_turn(*converse(rng))} for _ in range(32 * steps))
    return warm_start(name, None, steps=steps, words=words, examples=examples)


def in_turn(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]


def write_records(file, records):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def words_in(env, demonstrations=200):
    """The words and numbers of an environment's tasks and moves, for a model's vocabulary."""
    texts = []
    for task in arl.load_tasks(env).batch(1, size=demonstrations):
        for move in env.demonstrate(task, random.Random(0)):
            texts += [task.question, move.thought, move.answer or "", str(move.arguments)]
            texts += [f"<{move.tool}> </{move.tool}>"] if move.tool else []
    return sorted(set(re.findall(r"</?\w+>|\w+", " ".join(texts))))


def load(model):
    return arl.load_model(model, dtype="float32", mesh="data=1")


def episodes(model, env, tasks=None, **options):
    """For each sampled episode its records, with labels. A program has one for each reply."""
    options = ENGINE | LIMITS | {"layout": "labels", "samples": 1} | options
    records = arl.collect(load(model), env, tasks, **options)["records"]
    grouped = itertools.groupby(records, key=lambda record: (record["task"], record["sample"]))
    return [list(own) for _, own in grouped]


def asked(record):
    return record["prompt"][-1]["content"]


def replied(record):
    return record["completion"][-1]["content"]


def evaluate(model, env, tasks=None, **options):
    """The scores of sampled episodes, by default on held-out tasks."""
    tasks = tasks or arl.load_tasks(env, limit=HELD_OUT)
    return arl.evaluate(load(model), env, tasks, **ENGINE | LIMITS | {"temperature": 1} | options)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One seed of one arm. `is_on` says whether the method has its mechanism."""

    folder: Path
    seed: int
    is_on: bool

    def train(self, model, env, method, *, steps, **options):
        """Trains in the trial's folder, or resumes there. Returns the metrics of each step."""
        options = ENGINE | LIMITS | RUN | TRAINING | options
        arl.train(
            model, env, None, method, run_dir=self.folder, steps=steps, seed=self.seed, **options
        )
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def in_rounds(self, model, gather, **options):
        """Returns each round's summary. `gather(model, seed)` gets a new seed in each round."""
        options = LIMITS | RUN | {"prompts_per_step": 32, "learning_rate": 1e-3} | options
        return arl.train_in_rounds(
            model,
            lambda round: gather(round.model, 100 * self.seed + round.number),
            run_dir=self.folder,
            seed=self.seed,
            **options,
        )

    def part(self, name):
        """A trial for one of several trainings."""
        return dataclasses.replace(self, folder=self.folder / name)

    def stores(self):
        """The entries of the run's text stores, as its export has them."""
        export = self.folder.with_name(f"{self.folder.name}-export")
        if not export.exists():
            arl.export(self.folder, export)
        return json.loads((export / "stores.json").read_text())["stores"]


def with_stages(method, *stages):
    return dataclasses.replace(method, stages=[*method.stages, *stages])


@dataclasses.dataclass(frozen=True)
class Watch(arl.Stage):
    """Logs `metrics(batch)` of each batch that is about to be trained on, with its credit."""

    metrics: object

    def around_updates(self, update, context):
        def update_and_watch(state, batch):
            state, metrics = update(state, batch)
            return state, metrics | self.metrics(batch)

        return update_and_watch


def mean_of(records, name):
    """Over the steps that have the metric. Without any it is 0."""
    return statistics.fmean([x[name] for x in records if x.get(name) is not None] or [0])


def main(measure, passes):
    """Prints the figures as JSON, and fails unless only the arm with the mechanism passes.

    Args:
      measure: from a `Trial` to its figures by name.
      passes: the check, which takes the figures' means over the seeds as keywords.
    """
    script = sys.modules["__main__"]
    parser = argparse.ArgumentParser(description=script.__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--run_dir", type=Path, default=OUT / Path(script.__file__).stem)
    args = parser.parse_args()
    jax.config.update("jax_compilation_cache_dir", str(OUT / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    result = {"seeds": args.seeds}
    for arm in ("with", "without"):
        trials = [Trial(args.run_dir / f"{arm}-{x}", x, is_on=arm == "with") for x in args.seeds]
        measured = [measure(trial) for trial in trials]
        figures = {name: [round(float(x[name]), 3) for x in measured] for name in measured[0]}
        means = {name: statistics.fmean(values) for name, values in figures.items()}
        result[arm] = figures | {"passes": bool(passes(**means))}
    print(json.dumps(result))
    sys.exit(0 if result["with"]["passes"] and not result["without"]["passes"] else 1)
