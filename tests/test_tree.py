import dataclasses
import itertools

import jax
import numpy as np
import pytest

from agentrl_jax import estimators
from agentrl_jax.learner.activations import choose_lengths
from agentrl_jax.learner.minibatch import make_minibatch
from agentrl_jax.methods.credit import give_credit
from agentrl_jax.methods.presets import preset
from agentrl_jax.models.shapes import SHAPES
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.parallel.replicas import MeshReplicas, unstack
from agentrl_jax.training.examples import batch_of
from agentrl_jax.tree.packing import PADDING, pack, row_table
from agentrl_jax.tree.tree import Node, Tree
from agentrl_jax.tree.turns import NO_CONTEXT
from tests import flat, toys

table_of = jax.jit(row_table, static_argnums=1)
NEW_IDS = itertools.count()


def test_the_mask_covers_actions_only():
    prompt, first, second = Node(-1), Node(0), Node(1)
    prompt.add_given([1, 2])
    first.add_sampled([3, 4], [-1.0, -3.0])
    first.add_given([5, 6, 7])
    second.add_sampled([8], [-0.5])
    tree = Tree.build({0: prompt, 1: first, 2: second, 3: Node(1)}, 5)
    assert toys.path(tree, 2, "sampled").tolist() == [0, 0, 1, 1, 0, 0, 0, 1]
    (packed,) = unstack(pack([tree], budget=64).sequences[0])
    mask = table_of(packed, 7)[:2] != PADDING
    assert mask.tolist() == [[1, 1, 0, 0, 0, 1, 0], [1, 1, 0, 0, 0, 0, 0]]
    assert tree.entropy.tolist() == [0, 2, 0.5, 2, 0]  # A turn without tokens takes its parent's.


def test_too_few_leaves_are_filled_with_copies_of_the_last():
    tree = toys.random_tree(rng := np.random.default_rng(0))
    last, count = tree.leaves[-1], len(tree.leaves)
    grown = tree.resize(count + 2, rng)
    assert grown.leaves[:count] == tree.leaves and len(grown.leaves) == count + 2
    for copy in grown.leaves[count:]:
        assert (grown.parent[copy], grown.reward[copy]) == (tree.parent[last], tree.reward[last])
        assert toys.path(grown, copy).tolist() == toys.path(tree, last).tolist()


def test_too_many_leaves_are_thinned_uniformly_with_their_paths():
    tree = toys.random_tree(rng := np.random.default_rng(1), size=12)
    thinned = [tree.resize(2, rng) for _ in range(600)]
    for kept in thinned:
        assert set(kept.paths) == {node for leaf in kept.leaves for node in tree.paths[leaf]}
    counts = np.bincount([leaf for kept in thinned for leaf in kept.leaves])[tree.leaves]
    assert counts.sum() == 1200
    np.testing.assert_allclose(counts, 1200 / len(counts), atol=45)


def test_a_tree_that_fits_is_packed_once():
    trees = [toys.random_tree(np.random.default_rng(seed), 12) for seed in range(5)]
    packed = pack(trees, budget=256).size
    assert packed == toys.distinct_tokens(trees)
    assert packed < sum(tree.path_length(leaf) for tree in trees for leaf in tree.leaves)


@pytest.mark.parametrize("make_tree", [toys.random_tree, toys.tree_with_contexts])
@pytest.mark.parametrize("seed", range(20))
def test_every_sampled_token_sees_exactly_its_context(seed, make_tree):
    rng = np.random.default_rng(seed)
    trees = [make_tree(rng, int(rng.integers(2, 30))) for _ in range(3)]
    if seed % 3 == 0:  # With two kinds of token, many texts begin alike.
        trees = [dataclasses.replace(tree, tokens=tree.tokens % 2) for tree in trees]
    budget, replicas = int(rng.choice([64, 100, 512])), int(rng.choice([1, 3]))
    slots = [(tree, node) for tree in trees for node in range(len(tree.parent))]
    wanted = {}  # By leaf, each sampled token of its path, after all that the token should see.
    for slot, (tree, leaf) in enumerate(slots):
        for node in tree.paths[leaf] if leaf in tree.leaves else ():
            tokens = flat.seen_by(tree, node)
            ends = np.flatnonzero(tree.sampled[tree.span(node)]) + 1 - tree.length[node]
            wanted.setdefault(slot, []).extend(tokens[: len(tokens) + end] for end in ends)

    got = {}
    packing = pack(trees, budget=budget, replicas=replicas, longest=seed % 2 * 400)
    for group, origins in zip(packing.sequences, packing.origins, strict=True):
        assert len(group.tokens) == replicas
        for packed, leaves in zip(unstack(group), origins.leaf, strict=True):
            index = np.arange(len(packed.tokens))
            for leaf, row in zip(leaves, np.asarray(table_of(packed, 200)), strict=True):
                for at in packed.source[row[row != PADDING]]:
                    source = packed.previous[at]
                    visible = (index <= source) & (source < packed.subtree_end)
                    assert packed.positions[visible].tolist() == list(range(visible.sum()))
                    got.setdefault(leaf, []).append([*packed.tokens[visible], packed.tokens[at]])
    if make_tree is toys.tree_with_contexts:  # The strands of a row come in any order.
        got, wanted = ({leaf: sorted(row) for leaf, row in x.items()} for x in (got, wanted))
    assert got == wanted


def fan(prompt, leaves, response):
    nodes = {i: Node(0 if i else -1) for i in range(1 + leaves)}
    for i, node in nodes.items():
        node.add_given([i] * (response - 1 if i else prompt))
        if i:
            node.add_sampled([i], [0.0])
    return Tree.build(nodes, len(nodes))


@pytest.mark.parametrize(
    ("prompt", "longest", "replicas", "lengths", "tokens"),
    [
        (10, 0, 1, [256] * 4, 4 * (10 + 200)),
        (200, 4096, 1, [1024], 200 + 800),  # A long one is not.
        (240, 0, 1, [384] * 8, 8 * (240 + 100)),  # Unless the budget is fixed,
        (240, 4096, 4, [448], 4 * (240 + 200)),  # or replicas would stand idle.
    ],
)
def test_sequences_grow_for_long_prefixes(prompt, longest, replicas, lengths, tokens):
    packing = pack([fan(prompt, 8, 100)], budget=256, replicas=replicas, longest=longest)
    assert [packed.tokens.shape[1] for packed in packing.sequences] == lengths
    assert packing.size == tokens


def test_a_prefix_is_repeated_where_that_costs_less_than_computing_layers_again():
    # Whole, it would cost 1024 × 4/3. Two pieces of 600 tokens cost 2 × 640.
    packing = pack([fan(200, 8, 100)], budget=256, longest=4096, kept=700)
    assert [packed.tokens.shape[1] for packed in packing.sequences] == [640, 640]


def test_cutting_and_padding_add_little_to_a_long_tree_on_a_cpu():
    """The tree has the size of the workload w2, and the memory holds half of it."""
    packing = pack([fan(256, 19, 480)], budget=2048, longest=16384, kept=5120)
    assert sum(packed.tokens.size for packed in packing.sequences) < 1.08 * (256 + 19 * 480)


def test_chains_that_share_little_are_paired_so_that_they_fill_their_sequences():
    # In their own order, they would take 768, 1024 and 512.
    chains = [turn(0, sampled=size) for size in (600, 600, 400, 400)]
    tree = Tree.build(dict(enumerate([turn(-1, prompt=10), *chains])), 5)
    packing = pack([tree], budget=1024)
    assert [packed.tokens.shape[1] for packed in packing.sequences] == [1024, 1024]
    assert packing.size == 2 * 1010


def minibatches_on_h100s(trees, replicas):
    """As AT²PO packs them for Qwen3-4B, with the paper's limit on responses."""
    devices = MeshReplicas(toys.replicas(replicas).mesh, Chip("gpu", 80 * 10**9, None))
    lengths = choose_lengths(SHAPES["Qwen/Qwen3-4B"], devices, budget=None, rematerialize=None)
    batch, objective = (
        give_credit(batch_of(trees, 6192), rewards_as_credit),
        preset("at2po").objective,
    )
    parts = [batch.with_rollouts(batch.rollouts[i : i + 8]) for i in range(0, len(batch), 8)]
    return [make_minibatch(part, objective, lengths, replicas) for part in parts]


def rewards_as_credit(turns):
    return estimators.Credit(turns.reward, turns.reward, turns.reward)


def turn(parent, *, prompt=0, sampled=0, observed=0):
    """No two are equal."""
    node = Node(parent, reward=1.0)
    node.add_given([next(NEW_IDS)] * prompt)
    node.add_sampled([next(NEW_IDS)] * sampled, [0.0] * sampled)
    node.add_given([0] * observed)
    return node


def test_a_path_of_rebuilt_prompts_needs_no_long_sequence():
    nodes = {0: turn(-1, prompt=1500), 1: turn(0, sampled=50)}
    for i in range(2, 31):
        nodes[i] = dataclasses.replace(turn(i - 1, prompt=1500, sampled=50), context=NO_CONTEXT)
    (minibatch,) = minibatches_on_h100s([Tree.build(nodes, 31)], replicas=1)
    assert max(micro.packed.tokens.shape[1] for micro in minibatch.micro_batches) <= 16384
    assert (minibatch.packed_tokens, minibatch.trained_tokens) == (30 * 1550, 30 * 50)


def tree_of_the_papers_size(rng):
    """Ten chains and twelve branches, of two to seven turns."""
    nodes, depths = {0: turn(-1, prompt=250)}, {0: 0}
    for path in range(22):
        parent = 0 if path < 10 else nodes[rng.integers(1, len(nodes))].parent
        last = max(rng.integers(2, 8), depths[parent] + 1)
        for depth in range(depths[parent] + 1, last + 1):
            node = len(nodes)
            nodes[node] = turn(parent, sampled=rng.integers(80, 161), observed=500 * (depth < last))
            depths[node] = depth
            parent = node
    return Tree.build(nodes, 1 + 22 * 7)


def test_a_step_of_the_papers_size_is_packed_into_few_bytes():
    rng = np.random.default_rng(0)
    trees = [tree_of_the_papers_size(rng) for _ in range(64)]
    minibatches = minibatches_on_h100s(trees, replicas=4)
    scored = [
        micro.with_column("old", np.zeros(micro.packed.source.shape, np.float32))
        for minibatch in minibatches
        for micro in minibatch.micro_batches
    ]
    assert sum(len(tree.tokens) for tree in trees) > 2.3e6
    padded = sum(minibatch.padded_tokens for minibatch in minibatches)
    assert padded < 1.15 * sum(len(tree.tokens) for tree in trees)
    assert sum(x.nbytes for x in jax.tree.leaves(scored)) < 0.2e9
