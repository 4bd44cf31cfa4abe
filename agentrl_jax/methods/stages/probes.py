"""Trees that are built only to be scored.

A probe hangs what is to be scored on a rollout's own nodes, so packing computes each prefix once.
For a tree of N slots, it puts what belongs to node i in slot N + i or 2·N + i.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from agentrl_jax.agents.rules import Rules
from agentrl_jax.envs.environment import Move
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.models.decoder import Params
from agentrl_jax.tree.tree import Node, Tree
from agentrl_jax.tree.turns import NO_PARENT, ROOT

_PLACEHOLDER = "No information found."
_MARK = "\ufdd1"  # No text has it, so it shows where a format puts the answer.


def with_answers(tree: Tree, rules: Rules, answer: str) -> Tree:
    """The answer after the prompt and after each inner turn. Only its tokens are scored."""
    scored = rules.chat.tokenizer.encode(answer)
    size, nodes = len(tree.parent), {}
    for i, node in tree.nodes().items():
        if i not in tree.leaves:
            nodes[i] = _node(node.parent, given=node.tokens)
            nodes[size + i] = _node(i, given=_until_answer(node, rules), scored=scored)
    return Tree.build(nodes, 2 * size)


def with_blinded_turns(tree: Tree, rules: Rules) -> Tree:
    """The tree, and each later turn again, after a placeholder for its parent's observation."""
    size, inner = len(tree.parent), is_inner(tree)
    nodes = tree.nodes()
    for i, node in list(nodes.items()):
        if inner[i]:
            nodes[size + i] = _node(node.parent, given=_blinded(node, rules))
        if i != ROOT and node.parent != ROOT:
            said = _until_observation(node)
            nodes[2 * size + i] = dataclasses.replace(said, parent=size + node.parent)
    return Tree.build(nodes, 3 * size)


def with_prompt(tree: Tree, prompt: Sequence[int]) -> Tree:
    return Tree.build(tree.nodes() | {ROOT: _node(NO_PARENT, given=prompt)}, len(tree.parent))


def states_after_nodes(scorer: Scorer, weights: Params, trees: Sequence[Tree]) -> list[np.ndarray]:
    """Per tree, [N, D] the last hidden state after each node with children, and 0 elsewhere."""
    probes, inner = [], []
    for tree in trees:
        size, nodes = len(tree.parent), tree.nodes()
        inner.append([i for i in sorted(nodes) if i not in tree.leaves])
        probe = {i: _node(nodes[i].parent, given=nodes[i].tokens) for i in inner[-1]}
        for i in inner[-1]:
            probe[i].context = nodes[i].context
            probe[size + i] = _node(i, given=[], scored=[0])
        probes.append(Tree.build(probe, 2 * size))
    states = []
    for tree, ids, rows in zip(trees, inner, scorer.states(weights, probes), strict=True):
        states.append(np.zeros((len(tree.parent), rows.shape[1]), np.float32))
        states[-1][ids] = rows
    return states


def states_after_prompts(scorer: Scorer, weights: Params, prompts: Sequence[list[int]]) -> Any:
    """[prompts, D]."""
    trees = [Tree.build({ROOT: _node(NO_PARENT, given=prompt)}, 1) for prompt in prompts]
    return np.concatenate(states_after_nodes(scorer, weights, trees))


def is_inner(tree: Tree) -> np.ndarray:
    """[N] True for the turns that have children."""
    return np.isin(np.arange(len(tree.parent)), tree.parent[tree.parent > ROOT])


def turn_means(tree: Tree, values: np.ndarray) -> np.ndarray:
    """[N] the mean of [T] `values` over each node's sampled tokens."""
    running = np.concatenate([[0], np.cumsum(values * tree.sampled, dtype=float)])
    totals = running[tree.start + tree.length] - running[tree.start]
    return totals / np.maximum(tree.sampled_counts, 1)


def _node(parent: int, given: Sequence[int], scored: Sequence[int] = ()) -> Node:
    node = Node(parent)
    node.add_given(given)
    node.add_sampled(scored, [0.0] * len(scored))
    return node


def _until_answer(node: Node, rules: Rules) -> list[int]:
    """What a policy writes after the node, if it answers at once, before the answer itself."""
    reply = rules.dialogue.write(Move(answer=_MARK), rules.chat.lead(node.tokens))
    return rules.chat.encode(reply.partition(_MARK)[0])


def _blinded(node: Node, rules: Rules) -> list[int]:
    """Its tokens, with the placeholder inside the observation's frame, at the same length."""
    said = _until_observation(node).tokens
    seen = node.tokens[len(said) :]
    framed = rules.dialogue.protocol.results([_PLACEHOLDER], closed=said[-1] in rules.chat.eos_ids)
    head = _common_prefix(seen, framed)
    tail = _common_prefix(seen[head:][::-1], framed[::-1])
    filler = rules.chat.tokenizer.encode(_PLACEHOLDER)
    inside = (filler + filler[-1:] * len(seen))[: len(seen) - head - tail]
    return [*said, *seen[:head], *inside, *seen[len(seen) - tail :]]


def _common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences begin with alike."""
    shorter = min(len(first), len(second))
    return next((i for i in range(shorter) if first[i] != second[i]), shorter)


def _until_observation(node: Node) -> Node:
    """The node up to its last sampled token."""
    end = max((i + 1 for i, flag in enumerate(node.sampled) if flag), default=0)
    return Node(node.parent, node.tokens[:end], node.sampled[:end], node.logprobs[:end])
