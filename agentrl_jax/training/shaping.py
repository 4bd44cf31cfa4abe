"""Rewards that a method adds to the environment's, or puts in their place."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.base.errors import blamed
from agentrl_jax.base.imports import load
from agentrl_jax.envs.episode import Episode
from agentrl_jax.envs.reward import Score, normalize
from agentrl_jax.estimators import groups
from agentrl_jax.methods.options import RewardOptions
from agentrl_jax.parallel import hosts
from agentrl_jax.rollout.growing import Rollout

_ABSTENTIONS = ("i dont know", "i don’t know", "i do not know")


def shaped(
    rollouts: Sequence[Rollout], options: RewardOptions, limit: int, memory: Mapping[str, Any]
) -> list[Rollout]:
    """With new rewards in their trees. Their scores, and so the metrics, stay the environment's."""
    rewards = [[float(r.tree.reward[leaf]) for leaf in r.scores] for r in rollouts]
    if options.shaping == "abstention":
        bases = [[s.f1 if s.well_formed else -1 for s in r.scores.values()] for r in rollouts]
        answers = [
            [None if abstains(s) else normalize(s.answer) for s in r.scores.values()]
            for r in rollouts
        ]
        early = not is_late(options, memory)
        rewards = groups.abstention_rewards(bases, answers, early=early, cap=options.abstention_cap)
    elif options.shaping == "likeness":
        similarity = (
            load(options.similarity, "similarity") if options.similarity else groups.word_cosine
        )
        with blamed("--similarity"):
            rewards = [
                groups.likeness_rewards(
                    [score.em == 1 for score in r.scores.values()],
                    [_calls(r.episodes[leaf]) for leaf in r.scores],
                    similarity,
                    options.likeness_weight,
                )
                for r in rollouts
            ]
        rewards = hosts.exchange(rewards)[0]  # All hosts must agree.
    results = []
    for rollout, own in zip(rollouts, rewards, strict=True):
        (reward := rollout.tree.reward.copy())[list(rollout.scores)] = own
        for leaf in rollout.scores if options.length_buffer else ():
            length = rollout.episodes[leaf].response_tokens
            reward[leaf] += groups.length_penalty(length, limit, options.length_buffer)
        results.append(rollout._replace(tree=dataclasses.replace(rollout.tree, reward=reward)))
    return results


def abstains(score: Score) -> bool:
    return normalize(score.answer) in _ABSTENTIONS


def is_late(options: RewardOptions, memory: Mapping[str, Any]) -> bool:
    """Whether evaluations have fallen below the best so often that abstention is paid freely."""
    return (
        options.shaping == "abstention" and memory.get("setbacks", 0) >= options.abstention_patience
    )


def after_evaluation(memory: Mapping[str, Any], em: float) -> dict[str, Any]:
    best = memory.get("best_em", 0.0)
    return {**memory, "best_em": max(best, em), "setbacks": memory.get("setbacks", 0) + (em < best)}


def _calls(episode: Episode) -> str:
    """The turns that called tools, without their reasoning."""
    return "\n".join(
        text.rpartition("</think>")[2] for text in episode.texts("assistant")[: episode.calls]
    )
