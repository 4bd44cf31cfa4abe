"""The settings of a run that belong to no model, task, method or optimiser."""

import dataclasses
import re

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, names_of, option, report_unread

_SCORE_NAME = r"(eval_)?(loss|(by_benchmark\.|by_source\..+\.)?(em|f1|reward(_.+)?))"


@dataclasses.dataclass(frozen=True)
class RunOptions(Options):
    run_dir: str | None = option(
        None, "The run's folder or gs:// path. If it holds a run, that run resumes."
    )
    steps: int = option(
        100, "The total number of steps, so raising it continues a finished run.", low=1
    )
    seed: int = option(0, "Decides the order of the tasks, and what is sampled.", low=0)
    save_every: int = option(
        50, "The steps between checkpoints. The last step is always saved.", low=1
    )
    keep_checkpoints: int = option(2, "How many of the newest checkpoints to keep.", low=1)
    eval_every: int = option(
        0, "The steps between greedy evaluations. With 0 there are none.", low=0
    )
    keep_best: str | None = option(
        None, "Also keep the checkpoint with the best score of this name, such as em."
    )
    profile: bool = option(False, "Write a JAX trace of this launch's third step, or its last.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_best and not self.eval_every:
            raise UsageError("`keep_best` needs `eval_every=N`.")
        if self.keep_best and not re.fullmatch(_SCORE_NAME, self.keep_best):
            raise UsageError(
                f"`keep_best={self.keep_best}`: name a score, as em or by_benchmark.f1."
            )


@dataclasses.dataclass(frozen=True)
class TrainOptions(Options):
    method: str = option(
        "at2po", "A preset from `agentrl methods`, or your own as package.module:name."
    )
    prompts_per_step: int = option(64, "The tasks in each step. One tree is grown for each.", low=1)
    mini_batch_prompts: int = option(8, "The trees in each update.", low=1)
    max_staleness: int = option(
        0,
        "For how many steps an unfinished tree may carry over, so that no step waits for it.",
        low=0,
    )
    token_budget: int | None = option(
        None, "Stop early, once this many tokens have been sampled.", low=1
    )
    log_trees: int = option(2, "How many trees of each step to keep in the run folder.", low=0)


@dataclasses.dataclass(frozen=True)
class SftOptions(Options):
    prompts_per_step: int = option(8, "The examples in each step, which is one update.", low=1)


@dataclasses.dataclass(frozen=True)
class PreferenceOptions(Options):
    beta: float = option(
        0.1, "For DPO and KTO. The larger it is, the closer the model stays to its start.", low=1e-6
    )
    desirable_weight: float = option(1.0, "For KTO, the weight of a true label.", low=0)
    undesirable_weight: float = option(1.0, "For KTO, the weight of a false label.", low=0)
    balance_labels: bool = option(
        False, "For KTO, scale the second weight by the number of true labels over false ones."
    )


@dataclasses.dataclass(frozen=True)
class ObjectiveOptions(PreferenceOptions):
    objective: str = option(
        "likelihood",
        "What is minimised. The last three need records with a weight, pairs, and labels. Under "
        "dpo and kto, the default `learning_rate` is 1e-6.",
        choices=("likelihood", "weighted", "dpo", "kto"),
    )

    def refuse_unread(self) -> None:
        read = {"dpo": {"beta"}, "kto": names_of(PreferenceOptions)}.get(self.objective, set())
        for name in sorted(names_of(PreferenceOptions) - read):
            if getattr(self, name) != getattr(PreferenceOptions, name):
                report_unread(f"`objective={self.objective}` does not read `{name}`.")
