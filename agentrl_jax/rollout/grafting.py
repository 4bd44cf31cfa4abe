"""Joining paths that were grown from a rollout's prefixes to that rollout."""

import dataclasses
from collections.abc import Sequence

from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.tree.tree import Tree
from agentrl_jax.tree.turns import NO_CONTEXT


def grafted(rollout: Rollout, branches: Rollout | None, forks: Sequence[int]) -> Rollout:
    """The rollout with twice its node slots, and the branches in the new ones.

    A branch whose tools did not give the same results again has another past, and is left out.

    Args:
      rollout: without any columns.
      branches: its path i was grown from `rollout.start_at(forks[i])`.
      forks: the nodes that get a sibling.
    """
    tree, slots = rollout.tree, len(rollout.tree.parent)
    nodes = tree.nodes()
    episodes, scores = dict(rollout.episodes), dict(rollout.scores)
    first_path = int(tree.data["path"].max()) + 1
    new_nodes = branches.tree.nodes() if branches else {}
    for leaf in branches.tree.leaves if branches else ():
        assert branches
        path, number = branches.tree.paths[leaf], new_nodes[leaf].data["path"]
        shared = tree.paths[forks[number]][:-1]
        repeated, own = path[: len(shared)], path[len(shared) :]
        if not own or [new_nodes[i].tokens for i in repeated] != [nodes[i].tokens for i in shared]:
            continue
        moved = dict(zip(path, [*shared, *(slots + i for i in own)], strict=True))
        moved[NO_CONTEXT] = NO_CONTEXT
        lineage = {"path": first_path + number, "round": 1}
        lineage["origin"] = nodes[forks[number]].data["origin"]
        for i in own:
            node = new_nodes[i]
            context = None if node.context is None else moved[node.context]
            nodes[moved[i]] = dataclasses.replace(
                node, parent=moved[node.parent], context=context, data=node.data | lineage
            )
        episodes[moved[leaf]] = branches.episodes[leaf]
        scores[moved[leaf]] = branches.scores[leaf]
    tree = Tree.build(nodes, 2 * slots)
    return dataclasses.replace(rollout, tree=tree, episodes=episodes, scores=scores)
