"""Compares estimators' turn advantages with Monte Carlo values, for one frozen policy.

    python experiments/lookup/credit.py ARM.flags [ARM.flags ...] --model=MODEL [--flag=value ...]

An arm is a flag file for `agentrl train`, so it may name your own --credit or --branching. Other
flags apply to all arms. Each arm grows one tree per question and gives credit as in training. The
value V of each turn is then the mean reward of many new paths from its end.

The tools must be deterministic, since a path's state is found again by replaying its turns.
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import optax

import agentrl_jax as rl
from agentrl_jax.agents.demonstrations import begin
from agentrl_jax.agents.program import EVALUATION, TRAINING, RunJobs, Sampled
from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, names_of, option, require
from agentrl_jax.cli import naming, process
from agentrl_jax.cli.flags import Flags
from agentrl_jax.data.records import split_names
from agentrl_jax.methods.presets import method_of
from agentrl_jax.methods.stages import filters, signals
from agentrl_jax.methods.stages.stage import Context
from agentrl_jax.report.tables import Column, Table
from agentrl_jax.rollout.engine import step_key
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.tools.executor import Outcome
from agentrl_jax.training import setup
from agentrl_jax.training.settings import TRAIN_GROUPS, with_preset
from agentrl_jax.tree.turns import ROOT

STATES_AT_ONCE, RESAMPLES = 64, 1000
SAME_IN_ALL_ARMS = names_of(*setup.GROUPS, Sampling) - {"eval_data", "eval_set"}


@dataclasses.dataclass(frozen=True)
class CheckOptions(Options):
    arms: str | None = option(None, "Flag files; also as arguments.")
    questions: int = option(64, "Held-out questions, with one tree each.", low=2)
    rollouts: int = option(32, "Monte Carlo paths from the end of each turn.", low=1)


FLAGS = Flags("train", CheckOptions, *TRAIN_GROUPS, positional="arms")


class Resuming(Rules):
    """Starts each task at the transition in its column "start"."""

    def start(self, task, mode=EVALUATION):
        return task.columns["start"]


class MonteCarlo:
    """Values of states. Arms that reach the same tokens on a question share one estimate."""

    def __init__(self, model, rules, settings, rollouts):
        resuming = Resuming(rules.env, rules.chat, rules.limits, model.config.context)
        self._sampler = sampler_for(model, resuming, Growth(rollouts), settings)
        self._sampler.reserve(STATES_AT_ONCE)
        self._rules = rules
        self._seed = settings["seed"]
        self._values = {}

    def values(self, weights, batch):
        """For each tree, V by node. That of a leaf is its reward."""
        keys, new = [], {}
        for number, rollout in enumerate(batch):
            keys.append({})
            for node, start in replayed(self._rules, rollout.task, rollout.tree).items():
                key = keys[-1][node] = (number, *start.tokens)
                if key not in self._values:
                    new[key] = dataclasses.replace(rollout.task, columns={"start": start})
        wanted = list(new)
        for at in range(0, len(wanted), STATES_AT_ONCE):
            part = wanted[at : at + STATES_AT_ONCE]
            random_key = step_key(self._seed, 1 + len(self._values))  # The trees took step 0.
            grown = self._sampler.grow(weights, [new[key] for key in part], random_key)
            for key, rollout in zip(part, grown, strict=True):
                self._values[key] = np.mean([score.reward for score in rollout.scores.values()])
        return [
            {n: self._values[by_node[n]] if n in by_node else tree.reward[n] for n in tree.paths}
            for tree, by_node in zip(batch.trees, keys, strict=True)
        ]


def sampler_for(model, rules, growth, settings):
    engine = dataclasses.asdict(build(EngineOptions, settings))
    return rl.Sampler(model, rules, growth, sampling=build(Sampling, settings), **engine)


def replayed(rules, task, tree):
    """For the root and each turn that has children, the transition after it, with all tokens."""
    first = begin(rules, task)
    starts = {ROOT: first._replace(state=dataclasses.replace(first.state, mode=TRAINING))}
    for node in tree.paths:
        if node == ROOT or node in tree.leaves:
            continue
        before = starts[tree.parent[node]]
        tokens = tree.tokens[tree.span(node)].tolist()
        sampled = tokens[: tree.sampled_counts[node]]
        step = rules.resume(before.state, Sampled(sampled, stopped=True))
        while isinstance(step.request, RunJobs) and not step.state.episode.end:
            step = rules.resume(step.state, [Outcome(job.function()) for job in step.request.jobs])
        if [*sampled, *step.tokens] != tokens or rules.env.context or not step.opens_turn:
            raise UsageError("A turn did not replay. This needs plain, deterministic tools.")
        starts[node] = step._replace(tokens=[*before.tokens, *tokens])
    return starts


def credited(model, rules, tasks, settings):
    """An arm's trees, with credit as in training. No stage drops a tree or changes a reward."""
    method = method_of(settings)
    learner = rl.Learner(model, method.objective, optax.identity())
    state = learner.init(settings["seed"])
    sampler = sampler_for(model, rules, method.growth, settings)
    batch = sampler.grow(state.policy, tasks, step_key(settings["seed"], 0))
    context = Context(
        step=1,
        rng=np.random.default_rng(0),
        train_state=state,
        scorer=learner.scorer,
        rules=rules,
        frozen={},
        store=None,
    )
    for stage in method.stages:
        if isinstance(stage, filters.ChooseRows) or stage in signals.BY_NAME.values():
            batch, _ = stage.apply(batch, stage.init(), context)
    return rl.give_credit(batch, method.credit)


def turn_table(rollout, values):
    """[turns, 3]: the advantage, V minus V before the turn, and V minus the prompt's V."""
    tree, advantages = rollout.tree, rollout.turn_advantages()
    table = []
    for node in tree.paths:
        if node != ROOT:
            change = values[node] - values[tree.parent[node]]
            table.append([advantages[node], change, values[node] - values[ROOT]])
    return np.array(table)


def correlations(tables):
    """[2, 3]: with each of the two references, and a 95% interval from resampling the trees."""

    def of(chosen):
        return np.corrcoef(np.concatenate([tables[i] for i in chosen]).T)[0, 1:]

    draws = np.random.default_rng(0).integers(len(tables), size=(RESAMPLES, len(tables)))
    interval = np.nanquantile([of(draw) for draw in draws], [0.025, 0.975], axis=0)
    return np.vstack([of(range(len(tables))), interval]).T


def check(arguments):
    given = FLAGS.given(arguments)
    options, common = build(CheckOptions, given), FLAGS.defaults | given
    model = rl.load_model(require(common, "model"), mesh=common["mesh"], dtype=common["dtype"])
    task_setup = setup.Setup(common | {"limit": options.questions})
    env, tasks = task_setup.evaluation()
    rules, weights = task_setup.rules(env, model), model.weights()
    reference = MonteCarlo(model, rules, common, options.rollouts)
    rows = []
    for file in split_names(require(common, "arms")):
        settings = FLAGS.defaults | with_preset(FLAGS.given([f"--flagfile={file}"]) | given)
        if differing := sorted(x for x in SAME_IN_ALL_ARMS if settings[x] != common[x]):
            raise UsageError(f"{file} sets --{differing[0]}. Give that for all arms, as a flag.")
        batch = credited(model, rules, tasks, settings)
        found = correlations(list(map(turn_table, batch, reference.values(weights, batch))))
        cells = ["{:.2f} ({:.2f} to {:.2f})".format(*numbers) for numbers in found]
        paths = np.mean([len(tree.leaves) for tree in batch.trees])
        rows.append([Path(file).stem, paths, batch.counts["sampled_tokens"] / len(batch), *cells])
    columns = [Column("Arm"), Column("Paths", ".1f"), Column("Tokens per tree", ".0f")]
    columns += [Column("With V − V before the turn"), Column("With V − V of the prompt")]
    return Table("credit", "Correlation of turn advantages", columns, rows)


if __name__ == "__main__":
    process.prepare()
    try:
        print(check(sys.argv[1:]).as_markdown())
    except UsageError as error:
        sys.exit(naming.with_flags(str(error)))
