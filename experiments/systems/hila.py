"""HILA (USC-Melady/HILA) on `sums`: adopt a peer's answer, write a new one, or defer to an expert.

Every option is played, and the options of a state are a group. The outer loop then imitates the
expert's replies. The authors take the KL over the vocabulary, and we between each token and all
the others. Without the mechanism deferring is free, and the outer loop imitates the model itself.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from harness import asked, episodes, evaluate, in_turn, main, replied, warm_start_on, with_stages
from toys import rough_answer, sum_task

import agentrl_jax as arl
from agentrl_jax import estimators
from agentrl_jax.envs import Environment, Task

OPTIONS = {"a": "adopt", "w": "write", "d": "defer"}
EXPERT = arl.Expert(lambda messages: str(sum(map(int, messages[-1]["content"][:-1].split("+")))))


def option_reward(option, is_correct, defer_cost=0.3, write_cost=0.03):
    return float(is_correct) - {"defer": defer_cost, "write": write_cost}.get(option, 0)


def hila_loss(logprobs, reference, mask, rewards, group, clip=0.2, kl_weight=0.02, entropy=0.001):
    """The first three are [options, tokens], and `group` numbers each option's state from 0."""
    own, first = ((x * mask).sum(1) / mask.sum(1) for x in (logprobs, reference))
    advantage = estimators.zscore(rewards, jnp.ones(len(group)), group, deviation="population")
    ratio = jnp.exp(own - first)
    clipped = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)

    p, q = (jnp.clip(jnp.exp(x), 1e-9, 1 - 1e-6) for x in (logprobs, reference))
    kl = p * jnp.log(p / q) + (1 - p) * jnp.log((1 - p) / (1 - q))
    chance = jnp.exp(own) / jax.ops.segment_sum(jnp.exp(own), group, len(group))[group]
    spread = -(chance * jnp.log(chance)).sum() / (group.max() + 1)
    return -clipped.mean() + kl_weight * (kl * mask).sum() / mask.sum() - entropy * spread


slopes_of = jax.jit(jax.grad(hila_loss))


def state_of(task, own, peers, rewritten):
    """The decision after the answers. What each option would lead to is known beforehand."""
    outcomes = {"adopt": peers, "write": rewritten, "defer": task.answers[0]}
    return Task(f"{task.question}{own},{peers}", task.answers, columns={"outcomes": outcomes})


def sums(defer_cost):
    def reward(task, episode):
        option = OPTIONS.get(episode.answer)
        answer = task.columns["outcomes"].get(option) if task.columns else episode.answer
        return option_reward(option, answer in task.answers, defer_cost)

    return Environment(reward=reward, generate=sum_task, system_prompt="", answer_format="plain")


@dataclasses.dataclass(frozen=True)
class EveryOption(arl.Stage):
    """Writes the slopes of `hila_loss` as the advantages of the loss `plain`."""

    reference: object

    def frozen_models(self):
        return {"reference": self.reference}

    def around_growing(self, grow, state, context):
        def grow_options(tasks=None, **limits):
            answered = context.grow(tasks or context.draw())
            states = [state_of(x.task, *(y.answer for y in x.episodes.values())) for x in answered]
            starts = [arl.Start([option], trained=True) for option in OPTIONS]
            return grow(states, starts=[starts] * len(states), **limits)

        return grow_options

    def apply(self, batch, state, context):
        scorer, weights = context.frozen["reference"]
        batch = scorer.score(weights, batch, "first")
        batch = context.scorer.score(context.train_state.policy, batch, "now")
        rows = [(i, x, leaf) for i, x in enumerate(batch) for leaf in x.tree.leaves]
        now, first = (  # All options are equally long.
            np.stack([x.tree.at_sampled(leaf, x.per_token[name]) for _, x, leaf in rows])
            for name in ("now", "first")
        )
        rewards = np.array([x.tree.reward[leaf] for _, x, leaf in rows])
        slopes = slopes_of(now, first, np.ones_like(now), rewards, np.array([i for i, *_ in rows]))
        columns = [np.zeros(len(tree.tokens), np.float32) for tree in batch.trees]
        for (i, x, leaf), slope in zip(rows, np.asarray(slopes), strict=True):
            columns[i][x.tree.span(leaf)] = -slope * now.size  # That loss is a mean over tokens.
        return batch.with_column("per_token", "advantage", columns), state


def no_credit(turns):
    zeros = jnp.zeros_like(turns.reward)
    return estimators.Credit(value=zeros, turn_advantage=zeros, row_advantage=zeros)


def converse(rng):
    task = sum_task(rng.random())
    if rng.random() < 0.5:
        return [task.question, rough_answer(task, rng)]
    state = state_of(task, *(rough_answer(task, rng) for _ in range(3)))
    return [state.question, rng.choice(list(OPTIONS))]


def deferred(model, seed):
    """Of 256 questions, those on which the model defers, each with its own answer."""
    tasks = arl.load_tasks(sums(0), seed=seed).batch(1, size=256)
    answers = [replied(x) for (x,) in episodes(model, sums(0), tasks, samples=3, seed=seed)]
    states = [state_of(task, *answers[3 * i : 3 * i + 3]) for i, task in enumerate(tasks)]
    chosen = [x for (x,) in episodes(model, sums(0), states, seed=seed) if replied(x) == "d"]
    return [(asked(x).partition("?")[0] + "?", answers[3 * x["task"]]) for x in chosen]


def measure(trial):
    model, figures = warm_start_on("options", converse, steps=300), {}
    method = arl.preset("grpo", chains=3, credit=no_credit, loss="plain", kl_weight=0)
    method = with_stages(method, EveryOption(model))
    for name, cost in {"cheap": 0.1, "dear": 1.1}.items():
        env, part = sums(cost if trial.is_on else 0), trial.part(name)
        part.train(model, env, method, steps=12, learning_rate=3e-4, mini_batch_prompts=16)
        figures[f"defers_if_{name}"] = len(deferred(part.folder, trial.seed)) / 256

    def lessons(model, seed):
        pairs = [(x, EXPERT(x) if trial.is_on else own) for x, own in deferred(model, seed)]
        return [{"messages": in_turn(*pair)} for pair in pairs]

    (outer,) = trial.part("outer").in_rounds(trial.folder / "cheap", lessons, rounds=1, steps=30)
    return figures | {"unaided": evaluate(outer["model"], sums(0))["em"]}


def passes(defers_if_cheap, defers_if_dear, unaided):
    return defers_if_dear < defers_if_cheap - 0.1 and unaided > 0.6


if __name__ == "__main__":
    main(measure, passes)
