import numpy as np
import pytest

from agentrl_jax.tree.packing import NO_ROW, pack
from agentrl_jax.tree.tree import Node, Tree
from tests import toys


def test_the_mask_covers_actions_only():
    prompt, first, second = Node(-1), Node(0), Node(1)
    prompt.add_given([1, 2])
    first.add_sampled([3, 4], [-1.0, -3.0])
    first.add_given([5, 6, 7])
    second.add_sampled([8], [-0.5])
    tree = Tree.build({0: prompt, 1: first, 2: second, 3: Node(1)}, 5)
    assert toys.path(tree, 2, "sampled").tolist() == [0, 0, 1, 1, 0, 0, 0, 1]
    assert tree.rows(7).mask.tolist() == [[1, 1, 0, 0, 0, 1, 0], [1, 1, 0, 0, 0, 0, 0]]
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
    _, packed = pack(trees, budget=256, width=128)
    assert packed == sum(len(tree.tokens) for tree in trees)
    assert packed < sum(tree.path_length(leaf) for tree in trees for leaf in tree.leaves)


@pytest.mark.parametrize("seed", range(20))
def test_every_sampled_token_sees_exactly_its_path(seed):
    rng = np.random.default_rng(seed)
    trees = [toys.random_tree(rng, int(rng.integers(2, 30))) for _ in range(3)]
    budget, replicas = int(rng.choice([64, 100, 512])), int(rng.choice([1, 3]))
    rows, seen = [(tree, leaf) for tree in trees for leaf in tree.leaves], []
    for group in pack(trees, budget=budget, width=200, replicas=replicas, longest=seed % 2 * 400)[
        0
    ]:
        assert len(group) == replicas and len({len(packed.tokens) for packed in group}) == 1
        for packed in group:
            index = np.arange(len(packed.tokens))
            for row, targets in zip(packed.rows, packed.row_targets, strict=True):
                if row == NO_ROW:
                    continue
                seen.append(row)
                tokens, prompt = toys.path(*rows[row]), rows[row][0].length[0]
                for at in np.flatnonzero(toys.path(*rows[row], "sampled")):
                    source = packed.sources[targets[at - prompt]]
                    visible = (index <= source) & (source < packed.subtree_end)
                    assert packed.targets[targets[at - prompt]] == tokens[at]
                    assert packed.tokens[visible].tolist() == tokens[:at].tolist()
                    assert packed.positions[visible].tolist() == list(range(at))
    assert sorted(seen) == list(range(len(rows)))


def fan(prompt, leaves, response):
    nodes = {i: Node(0 if i else -1) for i in range(1 + leaves)}
    for i, node in nodes.items():
        node.add_given([0] * (response if i else prompt))
    return Tree.build(nodes, len(nodes))


@pytest.mark.parametrize(
    ("prompt", "longest", "replicas", "lengths", "tokens"),
    [
        (10, 4096, 1, [256] * 4, 4 * (10 + 200)),  # A short prefix is repeated.
        (240, 4096, 1, [768, 768], 2 * 240 + 800),  # A long one is not, or not often.
        (240, 0, 1, [384] * 8, 8 * (240 + 100)),  # Unless the budget is fixed,
        (240, 4096, 4, [384] * 2, 8 * (240 + 100)),  # or replicas would stand idle.
    ],
)
def test_sequences_grow_for_long_prefixes(prompt, longest, replicas, lengths, tokens):
    options = {"budget": 256, "width": 100, "replicas": replicas, "longest": longest}
    batches, packed = pack([fan(prompt, 8, 100)], **options)
    assert ([len(batch[0].tokens) for batch in batches], packed) == (lengths, tokens)
