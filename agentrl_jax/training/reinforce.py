"""One step of reinforcement learning: grow trees, give credit, update."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.errors import Halt, UsageError, blamed
from agentrl_jax.base.options import Options, option
from agentrl_jax.data.tasks import Task
from agentrl_jax.estimators import Credit, Turns, groups
from agentrl_jax.learner.activations import choose_lengths
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.learner.update import Forward, TrainState
from agentrl_jax.learner.updater import Example, UpdateOptions, Updater
from agentrl_jax.methods.method import TREES, Method
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.parallel.replicas import SAME, Replicas, unstack
from agentrl_jax.rollout.capacity import weight_bytes
from agentrl_jax.rollout.engine import Engine, EngineOptions, step_key
from agentrl_jax.rollout.growing import Rollout
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.training import collection, metrics, replay, shaping, signals, stages
from agentrl_jax.training.loop import StepResult
from agentrl_jax.tree.tree import Tree, stack_turns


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


class Teacher(NamedTuple):
    """A frozen model with the policy's tokenizer, whose weights are on the devices."""

    config: ModelConfig
    params: Params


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
        teacher: Teacher | None = None,
    ):
        method, batch, sampling = settings.method, settings.batch, settings.sampling
        if not sampling.temperature:
            raise UsageError("--temperature=0 makes all paths equal. Training needs more than 0.")
        self._rules, self._tasks, self._settings, self._method = rules, tasks, settings, method
        self.memory: Mapping[str, Any] = {}
        growth, trees = method.growth, batch.prompts_per_step
        reserved = weight_bytes(teacher.config, dtype, replicas).whole if teacher else 0
        self.engine = Engine(
            config, dtype, replicas, rules, growth, sampling, settings.engine, trees, reserved
        )
        self.updater = Updater(
            config,
            dtype,
            replicas,
            method.objective,
            settings.update,
            temperature=sampling.temperature,
            most_rows=min(batch.mini_batch_prompts, trees) * method.leaves,
            width=rules.longest_response,
        )
        if teacher:
            teacher.config.check_mesh(replicas.shape)
            lengths = choose_lengths(
                teacher.config, replicas, settings.update.micro_batch_tokens, None
            )
            forward = Forward(
                teacher.config, dtype, sampling.temperature, lengths.kept, replicas.chip
            )
            self._ask_teacher = functools.partial(
                Scorer(forward, replicas, lengths).trees, teacher.params
            )

        # Every host credits all trees, since each must know the whole mini-batch to pack it.
        credit = functools.partial(_credit_of_all, method.credit)
        self._credit = replicas.local().compile(credit, (SAME,), SAME)

    def step(self, state: TrainState, step: int, position: int) -> StepResult:
        began, settings, method = time.perf_counter(), self._settings, self._method
        rules = collection.scheduled(self._rules, method, step)

        def grow(tasks: Sequence[Task], wave: int) -> Any:
            key = step_key(settings.seed, step + (wave << 32))
            return self.engine.grow(state.policy, tasks, key, training=True, rules=rules)

        size, memory = settings.batch.prompts_per_step, dict(self.memory)
        kept, grown, counts, position = collection.collect(
            grow, rules, self._tasks, method, memory, step=step, position=position, size=size
        )
        rollout_s = time.perf_counter() - began

        tasks, rng = (
            [rollout.task for rollout in kept],
            np.random.default_rng([settings.seed, step]),
        )
        trees, extra = [self.rows(rollout, rng) for rollout in kept], dict[str, float]()
        if method.edits.replay:
            store = memory.get("successes", {})
            trees, extra["replayed_paths"] = replay.with_replays(tasks, trees, store, rng)
            memory["successes"] = replay.remembered(store, kept, method.edits.replay)
        examples, penalty = self.give_credit(state, tasks, trees), 0.0
        if (schedule := method.schedule).corridor_penalty:
            entropies = self.updater.scorer.trees(state.policy, trees, "entropy")
            extra["outside_corridor"], memory["entropies"] = stages.corridor(
                trees, entropies, memory.get("entropies", ()), schedule, rules.limits.max_turns
            )
            weight = method.objective.entropy_weight * groups.phase_weight(
                step, schedule.corridor_steps
            )
            penalty = weight * schedule.corridor_penalty * extra["outside_corridor"]
        state, updated = self._update(state, examples, step)
        update_s, self.memory = time.perf_counter() - began - rollout_s, memory

        record = metrics.rollout_metrics(grown, counts) | updated | extra
        record |= {
            "loss": updated["loss"] + penalty,  # It has no gradient.
            "advantage_size": metrics.advantage_size(examples),
            "dropped_trees": len(grown) - len(kept),
            "overlong_prompts": counts["overlong_prompts"],
            "rollout_s": rollout_s,
            "update_s": update_s,
            "sampled_tokens_per_s": counts["sampled_tokens"] / rollout_s,
            "packed_tokens_per_s": updated["packed_tokens"] / update_s,
        }
        shown = list(zip(kept, examples, strict=True))[: settings.batch.log_trees]
        described = [metrics.describe_tree(*pair, rules.chat.tokenizer) for pair in shown]
        return StepResult(state, position, record, described)

    def observe(self, scores: Mapping[str, Any]) -> None:
        if self._method.rewards.shaping == "abstention":
            self.memory = shaping.after_evaluation(self.memory, scores["eval_em"])

    @jax.profiler.annotate_function
    def give_credit(
        self, state: TrainState, tasks: Sequence[Task], trees: Sequence[Tree]
    ) -> list[Example]:
        if not trees:
            return []
        method, turns = self._method, [tree.turns for tree in trees]
        if method.needs_scores and not any("score" in own.annotations for own in turns):
            raise Halt(
                'This method needs the environment\'s `annotate` to give each turn a "score".'
            )
        if method.signal not in (None, "teacher"):
            values = (np.float32(own) for own in self._signal(state, tasks, trees))
            turns = [dataclasses.replace(t, signal=x) for t, x in zip(turns, values, strict=True)]
        with blamed("The credit function"):
            credits = unstack(
                self._credit(stack_turns(turns, self._settings.batch.prompts_per_step))
            )
        by_token: Sequence[np.ndarray | None] = [None] * len(trees)
        if method.signal == "teacher":
            by_token = [
                x - tree.logprobs for x, tree in zip(self._ask_teacher(trees), trees, strict=True)
            ]
        return [Example(*parts) for parts in zip(trees, credits, by_token, strict=False)]

    def rows(self, rollout: Rollout, rng: np.random.Generator) -> Tree:
        """Drops the unscored paths, and brings the tree to its number of rows."""
        tree, method = rollout.tree.keep(rollout.scores), self._method
        if method.leaves_per_chain:
            tree = tree.thin(method.leaves_per_chain, rng)
        return tree.resize(method.leaves, rng) if method.exact_leaves else tree

    def _signal(
        self, state: TrainState, tasks: Sequence[Task], trees: Sequence[Tree]
    ) -> list[np.ndarray]:
        kind, score = self._method.signal, self.updater.scorer.trees
        if kind == "critic":
            return signals.turn_values(lambda own: score(state.with_critic, own, "values"), trees)
        under_policy = functools.partial(score, state.policy)
        if kind == "observation":
            return signals.observation_gains(under_policy, self._rules, trees)
        if kind == "hint":
            return signals.hint_evidence(under_policy, self._rules, tasks, trees)
        return signals.answer_gains(
            under_policy, self._rules, tasks, trees, of_logs=kind == "answer_gain"
        )

    def _update(
        self, state: TrainState, examples: Sequence[Example], step: int
    ) -> tuple[TrainState, dict]:
        updater, size = self.updater, self._settings.batch.mini_batch_prompts

        def train(state: TrainState, own: Sequence[Example]) -> tuple[TrainState, dict]:
            batches = [updater.prepare(own[i : i + size]) for i in range(0, len(own), size)]
            return updater.train(state, [batch for batch in batches if batch.trained_tokens], step)

        if not self._method.schedule.last_turn_first:
            return train(state, examples)
        return stages.last_turn_first(
            train, lambda state, trees: updater.scorer.trees(state.policy, trees), state, examples
        )


def _credit_of_all(credit: Callable[[Turns], Credit], turns: Turns) -> Credit:
    return jax.vmap(credit, axis_name=TREES)(turns)
