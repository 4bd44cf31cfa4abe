"""ArCHer (YifeiZhou02/ArCHer) on `guess`: find a number from 0 to 7 in three tries.

A critic with two Q and two V heads learns from stored transitions. The actor is trained on fresh
actions in stored states. Our critic is a small network on hashed words, where the authors have a
text encoder. Without the mechanism, the critic is never fitted.
"""

import dataclasses
import functools
import itertools
import zlib

import jax.numpy as jnp
import numpy as np
from guess import ENV, GAMMA, TRIES, task_of, value_of
from harness import evaluate, main, mean_of, warm_start, with_stages
from toys import act, action_of

import agentrl_jax as arl
from agentrl_jax import estimators

CHAINS, FEATURES = 8, 256


def q_targets(rewards, done, slow_next_values, gamma=GAMMA):
    return np.asarray(rewards) + gamma * (1 - np.asarray(done)) * np.asarray(slow_next_values)


def advantages(q_values, values):
    return np.min(q_values, axis=0) - np.min(values, axis=0)


def encoded(histories):
    """A history is a list of actions and observations in turn."""
    return np.stack([_hashed(tuple(history)) for history in histories])


@functools.cache
def _hashed(history):
    words = [len(history), *enumerate(history)]
    return np.bincount([zlib.crc32(repr(x).encode()) % FEATURES for x in words], None, FEATURES)


@dataclasses.dataclass(frozen=True)
class Critic(arl.Stage):
    """Replaces the batch by fresh actions in stored states, which get the critic's advantages."""

    heads: arl.Predictor
    capacity: int = 4096
    updates: int = 25
    waiting_steps: int = 8

    def init(self):
        return {"q": self.heads.init(), "v": self.heads.init(), "buffer": []}

    def apply(self, batch, state, context):
        buffer = [*state["buffer"], *_transitions(batch)][-self.capacity :]
        numbers = [x["number"] for x in _draw(buffer, len(batch), context.rng)]
        of_numbers = [[x for x in buffer if x["number"] == number] for number in numbers]
        chosen = [_draw(transitions, CHAINS, context.rng) for transitions in of_numbers]
        starts = [[_start(x["state"]) for x in own] for own in chosen]
        fresh = context.grow(list(map(task_of, numbers)), starts=starts)
        states, taken = [], []
        for rollout, own in zip(fresh, chosen, strict=True):
            for leaf in rollout.tree.leaves:
                states.append(own[rollout.tree.turns.path[leaf]]["state"])
                action = action_of(rollout.episodes[leaf].texts("assistant")[-1])
                taken.append([*states[-1], action])
        before, after = encoded(states), encoded(taken)

        q, v, heads = state["q"], state["v"], self.heads
        for _ in range(self.updates):
            stored = _draw(buffer, 256, context.rng)
            rewards, done = [x["reward"] for x in stored], [x["done"] for x in stored]
            next_values = heads.predict(v, encoded([x["next"] for x in stored]), slow=True)
            targets = q_targets(rewards, done, next_values)
            v, _ = heads.fit(v, before, heads.predict(q, after, slow=True))
            q, _ = heads.fit(q, encoded([x["next"][:-1] for x in stored]), targets)

        values = heads.predict(v, before)
        fresh = _with_advantages(fresh, advantages(heads.predict(q, after), values))
        errors = np.abs(values.mean(axis=0) - [value_of(x) for x in states])
        fresh = fresh.with_metrics(value_error=errors.mean())
        if context.step <= self.waiting_steps:
            fresh = fresh.with_rollouts([])
        return fresh, {"q": q, "v": v, "buffer": buffer}


def _transitions(batch):
    for rollout in batch:
        for leaf in rollout.tree.leaves:
            episode, state = rollout.episodes[leaf], []
            actions = [action_of(turn) for turn in episode.texts("assistant")]
            steps = itertools.zip_longest(actions, episode.texts("tool"), episode.turn_rewards)
            for turn, (action, seen, reward) in enumerate(steps, 1):
                record = {"number": rollout.task.columns["number"], "reward": reward or 0}
                record |= {"state": state, "next": [*state, action, seen]}
                yield record | {"done": turn == len(actions)}
                state = record["next"]


def _draw(transitions, count, rng):
    return [transitions[i] for i in rng.integers(len(transitions), size=count)]


def _start(state):
    return arl.Start([act(action) for action in state[::2]], single_turn=True)


def _with_advantages(batch, by_leaf):
    """The last turn of each path is its only sampled one."""
    by_leaf, columns = iter(by_leaf), [np.zeros(len(x.tokens), np.float32) for x in batch.trees]
    for tree, column in zip(batch.trees, columns, strict=True):
        for leaf in tree.leaves:
            column[tree.span(leaf)] = next(by_leaf)
    return batch.with_column("per_token", "advantage", columns)


def no_credit(turns):
    return estimators.Credit(*[jnp.zeros_like(turns.reward)] * 3)


def measure(trial):
    model = warm_start("guess", ENV, steps=400, max_turns=TRIES)
    critic = Critic(arl.Predictor(heads=2, width=64, learning_rate=2e-3 if trial.is_on else 0.0))
    actor = {"credit": no_credit, "loss": "plain", "aggregation": "seq-mean-token-sum"}
    method = with_stages(arl.preset("grpo", chains=CHAINS, kl_weight=0, **actor), critic)
    records = trial.train(model, ENV, method, steps=40, max_turns=TRIES, learning_rate=5e-4)
    before, after = (
        evaluate(x, ENV, max_turns=TRIES, samples=4)["em"] for x in (model, trial.folder)
    )
    return {"value_error": mean_of(records[6:8], "value_error"), "gain": after - before}


def passes(value_error, gain):
    return value_error < 0.1 and gain > 0.05


if __name__ == "__main__":
    main(measure, passes)
