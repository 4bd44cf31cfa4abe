"""One step of reinforcement learning: grow trees, give credit, update."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.rules import Rules
from agentrl_jax.errors import UsageError
from agentrl_jax.estimators import Credit, Turns
from agentrl_jax.methods.method import Method
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.options import Options, option
from agentrl_jax.replicas import EACH, Replicas, stack, unstack
from agentrl_jax.rollout.engine import Engine, EngineOptions, step_key
from agentrl_jax.rollout.growing import Rollout
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.training import metrics
from agentrl_jax.training.loop import StepResult
from agentrl_jax.training.stream import draw
from agentrl_jax.training.update import TrainState
from agentrl_jax.training.updater import Example, UpdateOptions, Updater


@dataclasses.dataclass(frozen=True)
class BatchOptions(Options):
    prompts_per_step: int = option(64, "Trees grown per step.", low=1)
    mini_batch_prompts: int = option(8, "Trees per update.", low=1)
    log_trees: int = option(2, "Trees per step to keep in the run folder.", low=0)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything about a step but the model, the task and the hardware."""

    method: Method
    batch: BatchOptions = dataclasses.field(default_factory=BatchOptions)
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    engine: EngineOptions = dataclasses.field(default_factory=EngineOptions)
    update: UpdateOptions = dataclasses.field(default_factory=UpdateOptions)
    seed: int = 0


class Reinforce:
    """A `loop.Trainer`. `tasks(position)` is an endless stream."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        replicas: Replicas,
        rules: Rules,
        tasks: Callable[[int], Task],
        settings: Settings,
    ):
        method, batch, sampling = settings.method, settings.batch, settings.sampling
        if not sampling.temperature:
            raise UsageError("--temperature=0 makes all paths equal. Training needs more than 0.")
        self._local, self._rules, self._tasks = replicas.local(), rules, tasks
        self._settings = settings
        self.engine = Engine(
            config,
            dtype,
            replicas,
            rules,
            method.growth,
            sampling,
            settings.engine,
            batch.prompts_per_step,
        )
        self.updater = Updater(
            config,
            dtype,
            replicas,
            method.objective,
            settings.update,
            temperature=sampling.temperature,
            most_rows=min(batch.mini_batch_prompts, batch.prompts_per_step) * method.leaves,
            width=rules.longest_response,
        )

        def credit(turns: Turns) -> Credit:
            return jax.vmap(method.credit)(turns)

        # Every host credits all trees, since each must know the whole mini-batch to pack it.
        self._credit = self._local.compile(credit, (EACH,), EACH)

    def step(self, state: TrainState, step: int, position: int) -> StepResult:
        batch, began = self._settings.batch, time.perf_counter()
        hint = f"Prompts may have {self._rules.longest_prompt} tokens; see --max_prompt_tokens."
        tasks, after = draw(self._fitting_task, position, batch.prompts_per_step, hint)
        key = step_key(self._settings.seed, step)
        rollouts, counts = self.engine.grow(state.policy, tasks, key, training=True)
        rollout_s = time.perf_counter() - began

        examples = self.give_credit(rollouts, step)
        size = batch.mini_batch_prompts
        batches = [self.updater.prepare(examples[i : i + size]) for i in range(0, len(tasks), size)]
        state, updated = self.updater.train(state, [b for b in batches if b.trained_tokens], step)
        update_s = time.perf_counter() - began - rollout_s

        record = metrics.rollout_metrics(rollouts, counts) | updated
        record |= {
            "advantage_size": metrics.advantage_size(examples),
            "overlong_prompts": after - position - len(tasks),
            "rollout_s": rollout_s,
            "update_s": update_s,
            "sampled_tokens_per_s": counts["sampled_tokens"] / rollout_s,
            "packed_tokens_per_s": updated["packed_tokens"] / update_s,
        }
        shown = list(zip(rollouts, examples, strict=True))[: batch.log_trees]
        trees = [metrics.describe_tree(*pair, self._rules.chat.tokenizer) for pair in shown]
        return StepResult(state, after, record, trees)

    @jax.profiler.annotate_function
    def give_credit(self, rollouts: Sequence[Rollout], step: int) -> list[Example]:
        """Drops the unscored paths, brings each tree to its number of rows, and credits it."""
        rng = np.random.default_rng([self._settings.seed, step])
        trees = [r.tree.keep(r.scores).resize(self._settings.method.leaves, rng) for r in rollouts]
        count = self._local.count
        turns = [tree.turns for tree in trees + trees[:1] * (-len(trees) % count)]
        credits = self._credit(stack([stack(turns[i::count]) for i in range(count)]))
        by_replica = [unstack(own) for own in unstack(credits)]
        return [Example(tree, by_replica[i % count][i // count]) for i, tree in enumerate(trees)]

    def _fitting_task(self, position: int) -> Task | None:
        return task if self._rules.fits(task := self._tasks(position)) else None
