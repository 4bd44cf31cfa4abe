"""ToolVerse (arXiv 2607.15660), from a digest of the paper, on six tools over a dictionary.

A task is three requests, drawn along the tools' graph and verified by running them. A turn answers
one request. With r = 1 for a turn whose calls cover those of its request:

    A(t) = z(r(t)) + λ·z(F(t))        F(t) = r(t)·Σ γ^(j−t−1)·r(j), over the later turns j

The exponent, the second z, and that z compares the turns of one depth are our choices. Without the
mechanism, this is GRPO.
"""

import itertools
import random

import jax.numpy as jnp
import numpy as np
from harness import Watch, evaluate, main, mean_of, warm_start, with_stages
from toys import COLOURS, act

import agentrl_jax as arl
from agentrl_jax import estimators
from agentrl_jax.envs import Environment, Step, Task

NEEDS = {"login": [], "find": ["login"], "cart": ["login"], "price": ["find"], "pay": ["cart"]}
NEEDS["ship"] = ["pay", "price"]
WORDING = dict(zip(NEEDS, COLOURS, strict=False))  # A request does not name its tools.
REQUESTS = 3


def credit(turns, *, gamma=0.5, step_weight=0.5):
    is_turn, depth = turns.parent >= 0, estimators.depths(turns.parent)
    right = turns.turn_reward
    future = right * (estimators.discounted_sum(turns, right, gamma) - right) / gamma
    advantage = estimators.zscore(right, is_turn, depth)
    advantage += step_weight * estimators.zscore(future, is_turn, depth)
    return estimators.Credit(right + future, advantage, jnp.zeros_like(advantage))


def run(tool, database):
    """Returns whether the call went through. It reads what earlier tools have written."""
    if tool not in NEEDS or not all(needed in database for needed in NEEDS[tool]):
        return False
    database[tool] = len(database)
    return True


class Shop:
    """After each request, the database is as if it had been served."""

    def reset(self, task, seed):
        self._requests, self._database, self._is_flawless = list(task.columns["calls"]), {}, True
        return self._wording()

    def step(self, action):
        """Calls up to two tools."""
        wanted, trial = self._requests.pop(0), dict(self._database)
        is_right = set(wanted) <= {tool for tool in action.split()[:2] if run(tool, trial)}
        for tool in wanted:
            run(tool, self._database)
        self._is_flawless &= is_right
        done = not self._requests
        return Step(self._wording(), float(is_right), done, solved=done and self._is_flawless)

    def _wording(self):
        return " ".join(WORDING[tool] for tool in self._requests[0]) if self._requests else "out"


def generate(name):
    """Draws traces until the real tools accept one."""
    for attempt in itertools.count():
        rng, done, calls = random.Random(f"{name}/{attempt}"), [], []
        for _ in range(REQUESTS):
            ready = [x for x in NEEDS if x not in done and set(NEEDS[x]) <= set(done)]
            calls.append(rng.sample(ready, min(rng.randint(1, 2), len(ready))))
            done += calls[-1]
        task, shop = Task("?", columns={"calls": calls}), Shop()
        shop.reset(task, 0)
        if [shop.step(" ".join(tools)) for tools in calls][-1].solved:
            return task


def demonstrate(task, rng):
    """Half of its turns call tools at random."""
    for tools in task.columns["calls"]:
        yield act(" ".join(rng.choice([tools, rng.sample(list(NEEDS), len(tools))])))


ENV = Environment(
    world=Shop, generate=generate, demonstrate=demonstrate, system_prompt="", idle_reward=0.0
)


def spread(batch):
    """How far apart the advantages are of one task's wrong answers to the same request."""
    spreads = []
    for rollout, depth in itertools.product(batch, range(1, REQUESTS + 1)):
        tree, advantages = rollout.tree, []
        for leaf in tree.leaves:
            for node in tree.paths[leaf][depth : depth + 1]:
                own = rollout.per_turn["advantage"][node] + rollout.per_row["advantage"][leaf]
                advantages += [] if tree.turns.turn_reward[node] else [own]
        spreads += [np.ptp(advantages)] if len(advantages) > 1 else []
    return {"spread": float(np.mean(spreads))} if spreads else {}


def respects_the_graph(task):
    order = [tool for tools in task.columns["calls"] for tool in tools]
    return all(set(NEEDS[tool]) <= set(order[:i]) for i, tool in enumerate(order))


def measure(trial):
    model = warm_start("shop", ENV, steps=200)
    method = arl.preset("grpo", chains=8, kl_weight=0, credit=credit if trial.is_on else "grpo")
    records = trial.train(model, ENV, with_stages(method, Watch(spread)), steps=12, max_turns=8)
    return {
        "valid_traces": np.mean([respects_the_graph(task) for task in arl.load_tasks(ENV)]),
        "spread_of_wrong_turns": mean_of(records, "spread"),
        "success": evaluate(trial.folder, ENV, max_turns=8)["em"],
    }


def passes(valid_traces, spread_of_wrong_turns, success):
    return valid_traces == 1 and spread_of_wrong_turns < 1e-3 and success > 0.5


if __name__ == "__main__":
    main(measure, passes)
