"""The preset `magrpo` on `pair`: two roles each name a job, and must cover the two that are listed.

An episode has two rounds. Both roles see the same list, so they must come to differ. Without the
mechanism they share their weights, and can do no better than a coin.
"""

import random

from harness import evaluate, main, warm_start_on

import agentrl_jax as arl
from agentrl_jax.envs import Environment, Role, Task

JOBS = "abcd"
ROUNDS = 2


def cover(task, team):
    rewards = []
    for listed in task.columns["lists"]:
        first, second = team.ask("first", listed), team.ask("second", listed)
        rewards.append(float({first.text, second.text} == set(listed)))
        team.reward(second, rewards[-1])
    return sum(rewards) / ROUNDS


def generate(name):
    rng = random.Random(name)
    return Task("?", columns={"lists": ["".join(rng.sample(JOBS, 2)) for _ in range(ROUNDS)]})


def converse(rng):
    listed = rng.sample(JOBS, 2)
    return ["".join(listed), rng.choice(listed)]


def measure(trial):
    model = warm_start_on("pair", converse, steps=100)
    second = Role(max_tokens=2, policy="second" if trial.is_on else "policy")
    roles = {"first": Role(max_tokens=2), "second": second}
    env = Environment(program=cover, roles=roles, generate=generate)
    sizes = {"prompts_per_step": 6, "mini_batch_prompts": 32, "max_turns": 3}
    trial.train(model, env, arl.preset("magrpo"), steps=60, learning_rate=5e-4, **sizes)
    return {"covered": evaluate(trial.folder, env, max_turns=3)["reward"]}


def passes(covered):
    return covered > 0.9


if __name__ == "__main__":
    main(measure, passes)
