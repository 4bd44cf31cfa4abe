"""Runs a method's check on a tiny model: with its mechanism and without, for several seeds."""

import argparse
import dataclasses
import json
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


def warm_start(name, env, *, steps, model=None, max_turns=8):
    """A model that has imitated the environment's demonstrations. All seeds share it."""
    folder = OUT / "models" / name
    if not (folder / "export").exists():
        if not model and not (folder / "untrained").exists():
            arl.testing.tiny_model(folder / "untrained", WORDS)
        arl.supervise(
            model or folder / "untrained",
            env,
            None,
            run_dir=folder / "run",
            steps=steps,
            prompts_per_step=32,
            learning_rate=3e-3,
            warmup_steps=20,
            save_every=steps,
            max_turns=max_turns,
            **LIMITS | RUN,
        )
        arl.export(folder / "run", folder / "export")
    return folder / "export"


def evaluate(model, env, tasks=None, **options):
    """The scores of sampled episodes, by default on held-out tasks."""
    model = arl.load_model(model, dtype="float32", mesh="data=1")
    tasks = tasks or arl.load_tasks(env, limit=HELD_OUT)
    return arl.evaluate(model, env, tasks, **ENGINE | LIMITS | {"temperature": 1} | options)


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
