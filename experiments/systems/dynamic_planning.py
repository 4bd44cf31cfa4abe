"""Dynamic planning (arXiv 2509.03581), from digests of the paper, trained with `turn_ppo`.

A turn may open with a plan, which replaces the one in its context, and each of its tokens has a
charge. The task is ours: of four rooms, the first and third show the right door of the next one
too, which is dark. So only half of the plans are of use. Without the mechanism, plans are free.
"""

import dataclasses
import random

from harness import evaluate, main, mean_of, warm_start
from toys import DOORS, act, thought_of

import agentrl_jax as arl
from agentrl_jax.envs import Environment, Step, Task

ROOMS = 4
PLAN_TOKENS = 3  # Two tags and a word.
CHARGES = {"cheap": 0.001, "dear": 0.06}


class Corridor:
    def reset(self, task, seed):
        self._doors = list(task.columns["doors"])
        return self._view()

    def step(self, action):
        """Opens a door."""
        if action != self._doors.pop(0):
            return Step("dark", done=True)
        return Step(self._view()) if self._doors else Step("out", 1.0, done=True, solved=True)

    def _view(self):
        return "dark" if len(self._doors) % 2 else "".join(self._doors[:2])


def plans_of(episode):
    return [plan for plan in map(thought_of, episode.texts("assistant")) if plan]


def context(task, episode):
    return f"{''.join(plans_of(episode)[-1:])}|{episode.texts('tool')[-1]}"


def demonstrate(task, rng):
    """It plans at random, more often in the light. In the dark it follows even an old plan."""
    doors, plan = task.columns["doors"], ""
    for room, door in enumerate(doors):
        if room % 2:
            door = plan if plan in DOORS else rng.choice(DOORS)
        thought, chance = ("hm", 0.4) if room % 2 else (doors[room + 1], 0.7)
        thought = thought if rng.random() < chance else ""
        plan = thought or plan
        yield act(door, thought)


def corridor(charge):
    def reward(task, episode):
        plans, turns = len(plans_of(episode)), len(episode.texts("assistant"))
        cost = charge * PLAN_TOKENS * plans
        return {"reward": sum(episode.turn_rewards) - cost, "plans": plans, "turns": turns}

    return Environment(
        world=Corridor,
        context=context,
        reward=reward,
        generate=lambda x: Task("?", columns={"doors": random.Random(x).choices(DOORS, k=ROOMS)}),
        demonstrate=demonstrate,
        system_prompt="",
        idle_reward=0.0,
    )


def measure(trial):
    model, figures = warm_start("corridor", corridor(0), steps=300), {}
    method = arl.preset("turn_ppo", chains=4, critic_learning_rate=5e-3)
    for name, charge in CHARGES.items():
        own = dataclasses.replace(trial, folder=trial.folder / (name if trial.is_on else "free"))
        env = corridor(charge if trial.is_on else 0)
        last = own.train(model, env, method, steps=32, max_turns=8, learning_rate=5e-4)[-4:]
        figures[f"planning_if_{name}"] = mean_of(last, "reward_plans") / mean_of(
            last, "reward_turns"
        )
    return figures | {"success_if_dear": evaluate(own.folder, env, max_turns=8)["em"]}


def passes(planning_if_cheap, planning_if_dear, success_if_dear):
    return 0.1 < planning_if_dear < planning_if_cheap - 0.1 and success_if_dear > 0.5


if __name__ == "__main__":
    main(measure, passes)
