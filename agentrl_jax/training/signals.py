"""Scoring passes. Each hangs what it scores on the tree, so that the prefixes are computed once."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.errors import Halt, blamed
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Move
from agentrl_jax.parallel import hosts
from agentrl_jax.tree.tree import Node, Tree
from agentrl_jax.tree.turns import ROOT

Score = Callable[[Sequence[Tree]], list[np.ndarray]]  # As `Scorer.trees`, with its weights.
_PLACEHOLDER, _MARK = "No information found.", "\ufdd1"


def answer_gains(
    score: Score, rules: Rules, tasks: Sequence[Task], trees: Sequence[Tree], *, of_logs: bool
) -> list[np.ndarray]:
    """How much each turn, with its observation, raises the mean log-probability of the gold answer.

    Without `of_logs`, how much it raises the exponential of that.
    """
    lead_in = rules.dialogue.write(Move(answer=_MARK)).partition(_MARK)[0]
    probes, encode = [], rules.chat.tokenizer.encode
    for task, tree in zip(tasks, trees, strict=True):
        if not task.answers:
            raise Halt(f"This method scores the gold answer, and {task.question!r:.60} has none.")
        nodes = {i: _unscored(node) for i, node in tree.nodes().items() if i not in tree.leaves}
        for i in list(nodes):
            nodes[len(tree.parent) + i] = _scored(i, encode(lead_in), encode(task.answers[0]))
        probes.append(Tree.build(nodes, 2 * len(tree.parent)))
    gains = []
    for tree, probe, logprobs in zip(trees, probes, score(probes), strict=True):
        after = _means(probe, logprobs)[len(tree.parent) :]
        after = after if of_logs else np.exp(after)
        gains.append(np.where(_is_inner(tree), after - after[tree.parent], 0))
    return gains


def observation_gains(score: Score, rules: Rules, trees: Sequence[Tree]) -> list[np.ndarray]:
    """How much likelier each turn's observation makes the next turn than a placeholder would."""
    probes = []
    for tree in trees:
        nodes, size = tree.nodes(), len(tree.parent)
        for i, node in list(nodes.items()):
            if _is_inner(tree)[i]:
                nodes[size + i] = _scored(node.parent, _blinded(node, rules), [])
            if i != ROOT and node.parent != ROOT:
                nodes[2 * size + i] = dataclasses.replace(
                    _until_observation(node), parent=size + node.parent
                )
        probes.append(Tree.build(nodes, 3 * size))
    gains = []
    for tree, probe, logprobs in zip(trees, probes, score(probes), strict=True):
        seen, _, blind = _means(probe, logprobs).reshape(3, -1)
        later = (tree.parent > ROOT) & (tree.sampled_counts > 0)
        sums, counts = (
            np.bincount(tree.parent[later], x, len(seen)) for x in ((seen - blind)[later], None)
        )
        gains.append(sums / np.maximum(counts, 1))
    return gains


def hint_evidence(
    score: Score, rules: Rules, tasks: Sequence[Task], trees: Sequence[Tree]
) -> list[np.ndarray]:
    """Per turn, its log-probability with the hint in the prompt, less the sampler's."""
    assert rules.env.hint
    with blamed("The environment's hint"):
        prompts = [rules.start(task, rules.env.hint(task))[1] for task in tasks]
    probes = []
    for prompt, tree in zip(hosts.exchange(prompts)[0], trees, strict=True):  # All must pack alike.
        probes.append(Tree.build(tree.nodes() | {ROOT: _scored(-1, prompt, [])}, len(tree.parent)))
    return [
        _means(probe, logprobs - probe.logprobs) * probe.sampled_counts
        for probe, logprobs in zip(probes, score(probes), strict=True)
    ]


def turn_values(score: Score, trees: Sequence[Tree]) -> list[np.ndarray]:
    """The critic's value at the last token before each turn."""
    results = []
    for tree, values in zip(trees, score(trees), strict=True):
        results.append(own := np.zeros(len(tree.parent), np.float32))
        for node in tree.paths:
            own[node] = next(iter(values[tree.span(node)][tree.sampled[tree.span(node)]]), 0)
    return results


def _scored(parent: int, given: Iterable[int], scored: Sequence[int]) -> Node:
    (node := Node(parent)).add_given([*given])
    node.add_sampled(scored, [0.0] * len(scored))
    return node


def _unscored(node: Node) -> Node:
    return _scored(node.parent, node.tokens, [])


def _blinded(node: Node, rules: Rules) -> list[int]:
    """Its tokens, with the placeholder inside the observation's frame, at the same length."""
    said, filler = _until_observation(node).tokens, rules.chat.tokenizer.encode(_PLACEHOLDER)
    seen, closed = node.tokens[len(said) :], said[-1] in rules.chat.eos_ids
    framed = rules.dialogue.protocol.results([_PLACEHOLDER], closed=closed)
    head = _in_common(seen, framed)
    tail = _in_common(seen[head:][::-1], framed[::-1])
    inside = (filler + filler[-1:] * len(seen))[: len(seen) - head - tail]
    return [*said, *seen[:head], *inside, *seen[len(seen) - tail :]]


def _in_common(a: Sequence[int], b: Sequence[int]) -> int:
    return [*map(operator.eq, a, b), False].index(False)


def _until_observation(node: Node) -> Node:
    end = len(node.tokens) - [*node.sampled[::-1], True].index(True)
    return Node(node.parent, node.tokens[:end], node.sampled[:end], node.logprobs[:end])


def _is_inner(tree: Tree) -> np.ndarray:
    return np.isin(np.arange(len(tree.parent)), tree.parent[tree.parent > ROOT])


def _means(tree: Tree, values: np.ndarray) -> np.ndarray:
    """[N] over each node's sampled tokens."""
    sums = np.concatenate([[0], np.cumsum(values * tree.sampled, dtype=float)])
    return (sums[tree.start + tree.length] - sums[tree.start]) / np.maximum(tree.sampled_counts, 1)
