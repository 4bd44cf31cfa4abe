"""Compares estimators' turn advantages with Monte Carlo values, for one frozen policy.

    python experiments/lookup/credit.py ARM.flags [ARM.flags ...] --model=MODEL [--flag=value ...]

An arm is a flag file for `agentrl train`, so it may name your own --credit or --branching. Other
flags apply to all arms. Each arm grows one tree per question and gives credit as in training. The
value V of each turn is then the mean reward of many new paths from its end.

The tools must be deterministic, since a path's state is found again by replaying its turns.
"""

import copy
import dataclasses
import sys
from pathlib import Path

import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, names_of, option, require
from agentrl_jax.cli import process, train
from agentrl_jax.cli.flags import Flags
from agentrl_jax.cli.study_design import OF_THE_TASK
from agentrl_jax.data.records import split_names
from agentrl_jax.learner.updater import on_turns
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.report.tables import Column, Table
from agentrl_jax.rollout.engine import Engine, step_key
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.tools.executor import Outcome
from agentrl_jax.training.policy import open_policy
from agentrl_jax.training.reinforce import Reinforce
from agentrl_jax.training.setup import Setup
from agentrl_jax.tree.turns import ROOT

STATES_AT_ONCE, RESAMPLES = 64, 1000


@dataclasses.dataclass(frozen=True)
class CheckOptions(Options):
    arms: str | None = option(None, "Flag files; also as arguments.")
    questions: int = option(64, "Held-out questions, with one tree each.", low=2)
    rollouts: int = option(32, "Monte Carlo paths from the end of each turn.", low=1)


FLAGS = Flags("train", CheckOptions, *train.GROUPS, positional="arms")


class MonteCarlo:
    """Values of states. Arms that reach the same tokens on a question share one estimate."""

    def __init__(self, config, dtype, replicas, rules, settings, rollouts):
        resuming = copy.copy(rules)
        resuming.start = lambda start: start  # The engine is given states in the place of tasks.
        parts = Growth(rollouts), settings.sampling, settings.engine, STATES_AT_ONCE
        self._engine = Engine(config, dtype, replicas, resuming, *parts)
        self._rules, self._seed, self._values = rules, settings.seed, {}

    def values(self, params, tasks, trees):
        """For each tree, V by node. That of a leaf is its reward."""
        keys, new = [], {}
        for number, (task, tree) in enumerate(zip(tasks, trees, strict=True)):
            starts = dict(replayed(self._rules, task, tree))
            keys.append({node: (number, *tokens) for node, (_, tokens) in starts.items()})
            new |= {key: starts[n] for n, key in keys[-1].items() if key not in self._values}
        for at in range(0, len(wanted := list(new)), STATES_AT_ONCE):
            own = wanted[at : at + STATES_AT_ONCE]
            key = step_key(self._seed, 1 + len(self._values))  # The trees themselves took step 0.
            grown, _ = self._engine.grow(params, [new[k] for k in own], key, training=True)
            means = (np.mean([score.reward for score in r.scores.values()]) for r in grown)
            self._values.update(zip(own, means, strict=True))
        return [
            {n: self._values[own[n]] if n in own else tree.reward[n] for n in tree.paths}
            for tree, own in zip(trees, keys, strict=True)
        ]


def replayed(rules, task, tree):
    """Yields the root and each turn that has children, with the state and tokens after it."""
    starts = {ROOT: rules.start(task)}
    for node in (node for node in tree.paths if node != ROOT and node not in tree.leaves):
        state, context = starts[tree.parent[node]]
        tokens = tree.tokens[tree.span(node)].tolist()
        sampled = tokens[: tree.sampled_counts[node]]
        step = rules.after_segment(state, sampled, stopped=True)
        while step.jobs:
            step = rules.after_calls(step.state, [Outcome(job.function()) for job in step.jobs])
        if [*sampled, *step.tokens] != tokens or tree.context[node] < 0 or not step.opens_turn:
            raise UsageError("A turn did not replay. This needs plain, deterministic tools.")
        starts[node] = step.state, [*context, *tokens]
    yield from starts.items()


def turn_table(tree, credit, values):
    """[turns, 3]: the advantage, V minus V before the turn, and V minus the prompt's V."""
    advantages = on_turns(tree, credit).turn_advantage
    turns = (node for node in tree.paths if node != ROOT)
    return np.array(
        [[advantages[n], *(values[n] - values[m] for m in (tree.parent[n], ROOT))] for n in turns]
    )


def correlations(tables):
    """[2, 3]: with each of the two references, and a 95% interval from resampling the trees."""

    def of(chosen):
        return np.corrcoef(np.concatenate([tables[i] for i in chosen]).T)[0, 1:]

    draws = np.random.default_rng(0).integers(len(tables), size=(RESAMPLES, len(tables)))
    interval = np.nanquantile([of(draw) for draw in draws], [0.025, 0.975], axis=0)
    return np.vstack([of(range(len(tables))), interval]).T


def check(arguments):
    given, rows, reference = FLAGS.given(arguments), [], None
    options, common = build(CheckOptions, given), FLAGS.defaults | given
    policy, replicas = open_policy(require(common, "model")), MeshReplicas.parse(common["mesh"])
    setup = Setup(common | {"limit": options.questions})
    (env, tasks), dtype = setup.evaluation(), build(train.ModelOptions, common).compute_dtype
    rules = setup.rules(env, policy)
    for file in split_names(require(common, "arms")):
        own = FLAGS.given([f"--flagfile={file}"]) | given | {"prompts_per_step": len(tasks)}
        own = FLAGS.defaults | train.with_preset(own)
        if differing := sorted(x for x in OF_THE_TASK | names_of(Sampling) if own[x] != common[x]):
            raise UsageError(f"{file} sets --{differing[0]}. Give that for all arms, as a flag.")
        settings = train.read_settings(own)
        model = policy.config, dtype, replicas, rules
        trainer = Reinforce(*model, tasks.__getitem__, settings)
        reference = reference or MonteCarlo(*model, settings, options.rollouts)
        state, rng = trainer.updater.start(policy.read_params()), np.random.default_rng(0)
        key = step_key(settings.seed, 0)
        grown, counts = trainer.engine.grow(state.policy, tasks, key, training=True)
        trees = [trainer.rows(rollout, rng) for rollout in grown]
        credits = [example.credit for example in trainer.give_credit(state, tasks, trees)]
        values = reference.values(state.policy, tasks, trees)
        found = correlations(list(map(turn_table, trees, credits, values)))
        cells = ["{:.2f} ({:.2f} to {:.2f})".format(*numbers) for numbers in found]
        paths = np.mean([len(tree.leaves) for tree in trees])
        rows.append([Path(file).stem, paths, counts["sampled_tokens"] / len(tasks), *cells])
    columns = [Column("Arm"), Column("Paths", ".1f"), Column("Tokens per tree", ".0f")]
    columns += [Column("With V − V before the turn"), Column("With V − V of the prompt")]
    return Table("credit", "Correlation of turn advantages", columns, rows)


if __name__ == "__main__":
    process.prepare()
    try:
        print(check(sys.argv[1:]).as_markdown())
    except UsageError as error:
        sys.exit(str(error))
