"""An ended episode's score: by its answer or its world, and then by the user's reward."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from agentrl_jax.base.copies import detached
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, is_hosted, tools_of
from agentrl_jax.envs.episode import End, Episode
from agentrl_jax.envs.reward import Score, score_response
from agentrl_jax.envs.worlds import Step
from agentrl_jax.tools.waiting import resolve

_LARGEST_REWARD = float(np.finfo(np.float32).max)


def score_answer(
    env: Environment, task: Task, episode: Episode, response: str, *, check_format: bool
) -> Score:
    """−1 without a well-formed answer; else 1 for an exact match, and 0 for any other."""
    score = score_response(
        response, episode.answer, task.answers, check_format=check_format, tools=[*tools_of(env)]
    )
    if not task.answers:
        return dataclasses.replace(score, em=math.nan, f1=math.nan)
    if env.same_answer and score.well_formed:
        is_right = any(resolve(env.same_answer(score.answer, gold)) for gold in task.answers)
        em = 1.0 if is_right else 0.0
        return dataclasses.replace(score, reward=em, em=em, f1=max(score.f1, em))
    return score


def score_world(env: Environment, episode: Episode, last: Step, max_turns: int) -> Score:
    """The turns' rewards. Stopping early must not be a way to dodge their costs."""
    played_out = last.done or episode.end == End.OUT_OF_TURNS
    idle_turns = 0 if played_out else max_turns - episode.calls
    reward = sum(episode.turn_rewards) + idle_turns * env.idle_reward
    solved = 1.0 if last.solved else 0.0
    flaw = "" if played_out else "it left the world early, and was charged for the idle turns"
    return Score(reward=reward, em=solved, f1=solved, well_formed=played_out, flaw=flaw)


def wrong_score(env: Environment, task: Task, max_turns: int) -> Score:
    """What giving up earns. Of a user's reward that is not known, so it is taken to be 0."""
    if env.reward or is_hosted(env):
        reward = 0.0
    elif env.world:
        reward = min(max_turns * env.idle_reward, 0.0)
    else:
        reward = -1.0
    match = 0.0 if task.answers or env.world else math.nan
    return Score(reward=reward, em=match, f1=match)


def with_reward(score: Score, env: Environment, task: Task, episode: Episode) -> Score:
    """The score with the environment's own reward, if it has one."""
    if not env.reward:
        return score
    return with_value(score, resolve(env.reward(detached(task), detached(episode))))


def with_value(score: Score, value: Any) -> Score:
    """Named parts add up to the reward, unless one of them is called "reward"."""
    if not isinstance(value, Mapping) or not value:
        return dataclasses.replace(score, reward=finite(value, "the reward"))
    parts = {str(name): finite(part, f"the part {name!r}") for name, part in value.items()}
    reward = parts.pop("reward") if "reward" in parts else sum(parts.values())
    return dataclasses.replace(score, reward=reward, parts=parts)


def finite(value: Any, what: str) -> float:
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not is_number or not abs(float(value)) <= _LARGEST_REWARD:
        raise ValueError(f"{what} is {value!r:.60}, and no finite number")
    return float(value)
