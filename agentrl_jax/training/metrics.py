"""Summaries of rollouts: a step's metrics, and trees as text."""

import collections
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from agentrl_jax.agents.rules import EVENTS
from agentrl_jax.envs.episode import End
from agentrl_jax.envs.reward import Score
from agentrl_jax.learner.updater import Example, on_turns
from agentrl_jax.rollout.growing import Rollout
from agentrl_jax.text.tokenizer import Tokenizer
from agentrl_jax.tree.turns import NO_CONTEXT, ROOT

_TOTALS = (*EVENTS, "sampled_tokens", "prefilled_tokens", "evictions")


def mean(values: Iterable[float]) -> float:
    """NaN, which is recorded as null, if there are no values. NaN stands for no value."""
    values = [value for value in values if not math.isnan(value)]
    return statistics.fmean(values) if values else float("nan")


def mean_scores(scores: Sequence[Score]) -> dict[str, float]:
    """A part's mean is over the scores that have it."""
    rows = [named_values(score) for score in scores]
    names = dict.fromkeys(["reward", "em", "f1", *(name for row in rows for name in row)])
    return {name: mean(row[name] for row in rows if name in row) for name in names}


def named_values(score: Score) -> dict[str, float]:
    parts = {f"reward_{name}": value for name, value in score.parts.items()}
    return {"reward": score.reward, "em": score.em, "f1": score.f1, **parts}


def rollout_metrics(
    rollouts: Sequence[Rollout], counts: collections.Counter[str]
) -> dict[str, Any]:
    """Means over paths or trees, and totals of events. `docs/runs.md` defines each."""
    scores = [score for rollout in rollouts for score in rollout.scores.values()]
    episodes = [episode for rollout in rollouts for episode in rollout.episodes.values()]
    surprise = -sum(float(rollout.tree.logprobs.sum()) for rollout in rollouts)
    return {
        **mean_scores(scores),
        "format_failures": mean(not score.well_formed for score in scores),
        "entropy": surprise / max(counts["sampled_tokens"], 1),
        "equal_reward_trees": mean(
            len({score.reward for score in rollout.scores.values()}) <= 1 for rollout in rollouts
        ),
        "calls_per_path": mean(episode.calls for episode in episodes),
        "response_tokens": mean(episode.response_tokens for episode in episodes),
        **{f"end_{end}": mean(episode.end == end for episode in episodes) for end in End},
        **{name: counts[name] for name in _TOTALS},
        "slot_use": counts["sampled_tokens"] / max(counts["slot_steps"], 1),
        "scorer_failures": len(episodes) - len(scores),
    }


def advantage_size(examples: Sequence[Example]) -> float:
    """The mean absolute advantage over the turns of all rows."""
    return mean(
        abs(float(credit.turn_advantage[node] + credit.row_advantage[leaf]))
        for tree, credit, _ in examples
        for leaf in tree.leaves
        for node in tree.paths[leaf][1:]
        if credit
    )


def describe_tree(rollout: Rollout, example: Example, tokenizer: Tokenizer) -> dict[str, Any]:
    """A trained tree as JSON. Each node's text is split into sampled and given parts.

    A turn's advantage is the mean over its tokens, in all the rows that have it.
    """
    tree, credit, by_token = example
    assert credit is not None
    nodes, advantages = [], on_turns(tree, credit).turn_advantage
    for node in tree.paths:
        tokens, sampled = tree.tokens[tree.span(node)], tree.sampled[tree.span(node)]
        cuts = np.flatnonzero(np.diff(sampled)) + 1
        parts = [
            {"sampled": bool(flags[0]), "text": tokenizer.decode(ids.tolist(), special=True)}
            for ids, flags in zip(np.split(tokens, cuts), np.split(sampled, cuts), strict=True)
            if len(ids)
        ]
        episode = rollout.episodes.get(node)
        own = [] if by_token is None else by_token[tree.span(node)][sampled].tolist()
        nodes.append(
            {
                "id": node,
                "parent": None if node == ROOT else int(tree.parent[node]),
                "parts": parts,
                "entropy": float(tree.entropy[node]),
                "value": float(credit.value[node]),
                "advantage": float(advantages[node]) + statistics.fmean(own or [0]),
                "reward": float(tree.reward[node]) if node in tree.leaves or episode else None,
                "turn_reward": float(tree.data["turn_reward"][node]),
                "fresh": node != ROOT and bool(tree.context[node] == NO_CONTEXT),
                "end": episode.end if episode else None,
            }
        )
    task = rollout.task
    return {"question": task.question, "answers": list(task.answers), "nodes": nodes}
