"""Our variant of Klear-AgentForge (arXiv 2511.05951), of which we know only an outline.

One model imitates demonstrations of `lookup` and of `sums`. GRPO then trains a copy on each, and
the result is θ_sft + the mean of their changes to it. Without the mechanism nothing is merged, and
the result is the copy that was trained on `lookup`.
"""

import dataclasses
import random

from harness import evaluate, main, warm_start
from toys import rough_answer, sum_task

import agentrl_jax as arl
from agentrl_jax.envs import Move

LOOKUP = arl.make_env("lookup", max_hops=2)
SUMS = dataclasses.replace(
    LOOKUP,
    generate=sum_task,
    demonstrate=lambda task, rng: [Move(answer=rough_answer(task, rng))],
    annotate=None,
)
DOMAINS = {"lookup": LOOKUP, "sums": SUMS}
STEPS = {"lookup": 10, "sums": 40}


def mixed_task(name):
    is_a_sum = random.Random(f"{name}/").random() < 0.25
    return (SUMS if is_a_sum else LOOKUP).generate(name)


MIXED = dataclasses.replace(
    SUMS,
    generate=mixed_task,
    demonstrate=lambda task, rng: (LOOKUP if task.columns else SUMS).demonstrate(task, rng),
)


def measure(trial):
    first = warm_start("two_domains", MIXED, steps=700, max_turns=3)
    method = arl.preset("grpo", chains=8, kl_weight=0)
    runs = []
    for name in DOMAINS if trial.is_on else ["lookup"]:
        part = trial.part(name)
        part.train(first, DOMAINS[name], method, steps=STEPS[name], learning_rate=5e-4, max_turns=3)
        runs.append(part.folder)
    result = trial.folder / "merged"
    if not result.exists():
        arl.merge(runs, result, base=first)
    gains = {}
    for name, env in DOMAINS.items():
        before, after = (evaluate(model, env, max_turns=3)["em"] for model in (first, result))
        gains[f"{name}_gain"] = after - before
    return gains


def passes(lookup_gain, sums_gain):
    return min(lookup_gain, sums_gain) > 0.08


if __name__ == "__main__":
    main(measure, passes)
