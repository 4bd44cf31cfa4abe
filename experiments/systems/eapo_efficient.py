"""Our variant of EAPO for efficient tool use (arXiv 2606.02132), of which we know the abstract.

Every formula is ours. Two of eight chains must answer at once. A success pays for the calls that
it made beyond the fewest, the more the easier its task. Unlikely tokens get more of a positive
advantage. Without those three, this is GRPO. Half of the questions hold the page that they need.
"""

import dataclasses
import random

import jax.numpy as jnp
from harness import evaluate, main, warm_start, with_stages
from toys import NAMES, VALUES, search

import agentrl_jax as arl
from agentrl_jax import estimators
from agentrl_jax.envs import Environment, Move, Task

CHAINS = 8


@dataclasses.dataclass(frozen=True)
class Frugal(arl.Stage):
    """R − cost·(the share of successes)·(calls − the fewest of a success), for each success."""

    opening: str = "<answer>"
    without_tools: int = 2
    cost: float = 0.1

    def around_growing(self, grow, state, context):
        starts = [arl.Start(opening=self.opening, trained=True)] * self.without_tools
        starts += [arl.Start()] * (CHAINS - self.without_tools)

        def grow_mixed(tasks=None, **limits):
            tasks = tasks or context.draw()
            return grow(tasks, starts=[starts] * len(tasks), **limits)

        return grow_mixed

    def apply(self, batch, state, context):
        return batch.with_trees([self._charged(rollout) for rollout in batch]), state

    def _charged(self, rollout):
        tree = rollout.tree
        calls = {x: rollout.episodes[x].calls for x in tree.leaves if tree.reward[x] > 0}
        reward = tree.reward.copy()
        for leaf, count in calls.items():
            ease = len(calls) / len(tree.leaves)
            reward[leaf] -= self.cost * ease * (count - min(calls.values()))
        return dataclasses.replace(tree, reward=reward)


def loss(logprobs, old_logprobs, advantages, turn_ids, weights):
    """PPO's, on A·(1 + 0.2·sign(A)·(1 − 2π_old))."""
    scale = 1 + 0.2 * jnp.sign(advantages) * (1 - 2 * jnp.exp(old_logprobs))
    return estimators.ppo_loss(logprobs, old_logprobs, advantages * scale, turn_ids, weights)


def generate(name):
    rng = random.Random(name)
    asked, value = rng.choice(NAMES), rng.choice(VALUES)
    source, page = rng.choice([("with_page", f"{value} "), ("without_page", "")])
    return Task(f"{page}{asked}?", (value,), source, {"facts": {asked: value}})


def demonstrate(task, rng):
    """Most search, whether or not they need to."""
    ((asked, value),) = task.columns["facts"].items()
    if rng.random() < 0.85:
        return [Move("search", {"query": asked}), Move(answer=value)]
    return [Move(answer=value)]


MIXED = Environment(
    tools=[search],
    generate=generate,
    demonstrate=demonstrate,
    system_prompt="",
    answer_format="answer_tag",
)


def measure(trial):
    model = warm_start("mixed", MIXED, steps=300)
    method = arl.preset("grpo", chains=CHAINS, kl_weight=0)
    if trial.is_on:
        method = with_stages(arl.preset("grpo", chains=CHAINS, kl_weight=0, loss=loss), Frugal())
    trial.train(model, MIXED, method, steps=20, max_turns=8)
    tasks, figures = arl.load_tasks(MIXED, limit=256).all(), {"accuracy": 0}
    for source in ("with_page", "without_page"):
        own = [task for task in tasks if task.source == source]
        scores = evaluate(trial.folder, MIXED, own, max_turns=8)
        figures[f"calls_{source}"] = scores["tool_calls"] / len(own)
        figures["accuracy"] += scores["em"] * len(own) / len(tasks)
    return figures


def passes(accuracy, calls_with_page, calls_without_page):
    return accuracy > 0.9 and calls_with_page < 0.3 and calls_without_page > 0.9


if __name__ == "__main__":
    main(measure, passes)
