"""A store of each task's latest successes, as JSON, to put into groups that have none."""

import base64
import dataclasses
import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from agentrl_jax.data.tasks import Task
from agentrl_jax.rollout.growing import Rollout
from agentrl_jax.tree.tree import Node, Tree
from agentrl_jax.tree.turns import NO_CONTEXT

Store = Mapping[str, Sequence[str]]
_SUCCESS, _LOW_MEAN, _LOW_DEVIATION = 0.1, 0.2, 0.05


def with_replays(
    tasks: Sequence[Task], trees: Sequence[Tree], store: Store, rng: np.random.Generator
) -> tuple[list[Tree], int]:
    """In a group whose chains all failed alike, a stored one takes the place of the first."""
    results, count = [], 0
    for task, tree in zip(tasks, trees, strict=True):
        rewards, known = tree.reward[tree.leaves], store.get(_key(task))
        if known and len(rewards) and rewards.mean() < _LOW_MEAN and rewards.std() < _LOW_DEVIATION:
            first = tree.paths[min(tree.leaves)][1:]
            nodes = {i: node for i, node in tree.nodes().items() if i not in first}
            for at, node in enumerate(_unpacked(known[int(rng.integers(len(known)))])):
                nodes[first[0] + at] = dataclasses.replace(node, parent=at and first[0] + at - 1)
            tree, count = Tree.build(nodes, len(tree.parent)), count + 1
        results.append(tree)
    return results, count


def remembered(store: Store, rollouts: Sequence[Rollout], size: int) -> Store:
    store = dict(store)
    for task, tree, _, scores in rollouts:
        if successes := [leaf for leaf in sorted(scores) if tree.reward[leaf] > _SUCCESS][-size:]:
            nodes = tree.nodes()
            new = [_packed([nodes[i] for i in tree.paths[leaf][1:]]) for leaf in successes]
            store[_key(task)] = [*store.get(_key(task), ()), *new][-size:]
    return store


def _key(task: Task) -> str:
    return hashlib.sha256(ascii((task.question, dict(task.columns))).encode()).hexdigest()[:24]


def _packed(path: Sequence[Node]) -> str:
    rows = [[node.tokens, node.sampled, node.reward, node.context == NO_CONTEXT] for node in path]
    return base64.b64encode(zlib.compress(json.dumps(rows).encode())).decode()


def _unpacked(text: str) -> list[Node]:
    """Its log-probabilities are unknown. The trainer scores it, as it does every row."""
    return [
        Node(
            0,
            tokens,
            sampled,
            [np.nan if x else 0.0 for x in sampled],
            reward,
            context=NO_CONTEXT if fresh else None,
        )
        for tokens, sampled, reward, fresh in json.loads(zlib.decompress(base64.b64decode(text)))
    ]
