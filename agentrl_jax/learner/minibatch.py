"""From rollouts with credit to the arrays of one update."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import report_unread
from agentrl_jax.learner.activations import Lengths
from agentrl_jax.learner.objective import Objective
from agentrl_jax.models.layers.truncation import Truncation
from agentrl_jax.rollout.batch import ADVANTAGE, Batch, Rollout
from agentrl_jax.tree import packing, rows
from agentrl_jax.tree.packing import Packed
from agentrl_jax.tree.tree import Tree
from agentrl_jax.tree.turns import ROOT


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class MicroBatch:
    """One packed sequence for each replica. It is a pytree, with a leading replica axis.

    Attributes:
      packed: [L] tokens, and what says which of them see each other and which rows they are in.
      per_token: [M] columns, with a value for each token that a turn sampled.
      per_row: [R] columns.
      on_policy: [] if True, the current weights are those that sampled, and "old" is not read.
      temperature, truncation: with which the tokens were sampled.
      width: W, of the rows that the loss sees.
    """

    packed: Packed
    per_token: Mapping[str, Any]
    per_row: Mapping[str, Any]
    on_policy: Any
    temperature: float = dataclasses.field(metadata={"static": True})
    truncation: Truncation = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})

    def with_column(self, name: str, values: Any) -> "MicroBatch":
        """The micro-batch with a column per token added or replaced."""
        return dataclasses.replace(self, per_token={**self.per_token, name: values})

    def __repr__(self) -> str:
        return f"MicroBatch(shape={self.packed.tokens.shape}, columns={sorted(self.per_token)})"


@dataclasses.dataclass(frozen=True, repr=False)
class MiniBatch:
    """The trees of one update, packed into micro-batches.

    Attributes:
      micro_batches: pytrees with one sequence for each replica along their first axis.
      packed_tokens: what the model sees, without padding.
      padded_tokens: the same, with padding.
      distinct_tokens: what it would see if no tree were cut.
      tree_tokens: the same, if equal texts were not merged.
      flat_tokens: what it would see with one sequence per row.
      trained_tokens: over all rows.
      skipped_trees, skipped_tokens: trees that cannot move the gradient, and their trained tokens.
        They count in the loss's weights, but are not packed.
    """

    micro_batches: tuple[MicroBatch, ...]
    packed_tokens: int
    padded_tokens: int
    distinct_tokens: int
    tree_tokens: int
    flat_tokens: int
    trained_tokens: int
    skipped_trees: int
    skipped_tokens: int

    def with_column(self, name: str, values: Sequence[Any]) -> "MiniBatch":
        """The mini-batch with a column per token. `values` has its part for each micro-batch."""
        pairs = zip(self.micro_batches, values, strict=True)
        micro_batches = tuple(micro.with_column(name, part) for micro, part in pairs)
        return dataclasses.replace(self, micro_batches=micro_batches)

    def __repr__(self) -> str:
        sizes = f"{self.packed_tokens} packed tokens, {self.trained_tokens} trained"
        return f"MiniBatch({len(self.micro_batches)} micro-batches, {sizes})"


@dataclasses.dataclass(frozen=True)
class _RowSizes:
    """[N] of one tree, at its leaves: each row's trained tokens, runs of them, and turns."""

    tokens: np.ndarray
    runs: np.ndarray
    turns: np.ndarray


def make_minibatch(
    batch: Batch, objective: Objective, lengths: Lengths, replicas: int, *, chunks: bool = False
) -> MiniBatch:
    """Weighs the tokens over all of `batch`, and then cuts it into micro-batches.

    With `chunks`, those are cut for recurrent layers.
    """
    _check_credit(batch, objective)
    sizes = [_row_sizes(rollout.tree, objective.turns_once) for rollout in batch]
    row_weights = _row_weights(sizes, objective.aggregation, batch.response_limit)
    needed = [i for i, rollout in enumerate(batch) if _moves_gradient(rollout, objective)]
    rollouts = [batch[i] for i in needed]
    trees = [rollout.tree for rollout in rollouts]
    sequences, origins, packed_tokens, distinct_tokens = packing.pack(
        trees,
        budget=lengths.budget,
        longest=lengths.longest,
        kept=lengths.kept,
        replicas=replicas,
        whole_rows=objective.whole_rows,
        turns_once=objective.turns_once,
        routes=True,
        chunks=chunks,
    )

    per_token = _token_columns(rollouts, origins, objective, sizes) if rollouts else {}
    leaves = [origin.leaf for origin in origins]
    per_row = {"weight": packing.gather([row_weights[i] for i in needed], leaves)}
    if ADVANTAGE in objective.columns and not objective.turns_once:
        per_row[ADVANTAGE] = packing.gather([x.per_row[ADVANTAGE] for x in rollouts], leaves)
    micro_batches = tuple(
        MicroBatch(
            packed=packed,
            per_token={name: column[i] for name, column in per_token.items()},
            per_row={name: column[i] for name, column in per_row.items()},
            on_policy=np.zeros(replicas, bool),
            temperature=batch.temperature,
            truncation=batch.truncation,
            width=_width(packed, batch.response_limit),
        )
        for i, packed in enumerate(sequences)
    )

    trained_tokens = sum(int(size.tokens.sum()) for size in sizes)
    return MiniBatch(
        micro_batches=micro_batches,
        packed_tokens=packed_tokens,
        padded_tokens=sum(packed.tokens.size for packed in sequences),
        distinct_tokens=distinct_tokens,
        tree_tokens=sum(int(tree.length[list(tree.paths)].sum()) for tree in trees if tree.leaves),
        flat_tokens=sum(tree.path_length(leaf) for tree in trees for leaf in tree.leaves),
        trained_tokens=trained_tokens,
        skipped_trees=len(batch) - len(needed),
        skipped_tokens=trained_tokens - sum(int(sizes[i].tokens.sum()) for i in needed),
    )


def _check_credit(batch: Batch, objective: Objective) -> None:
    def lacks(name: str) -> bool:
        return name in objective.columns and any(name not in x.per_turn for x in batch)

    if lacks(ADVANTAGE):
        raise UsageError(f"`batch` has no column {ADVANTAGE!r}. Pass it through give_credit first.")
    if lacks("value_target") and not all("value_target" in x.per_token for x in batch):
        report_unread("`credit` gives no value_target, so the critic cannot be trained.")


def _moves_gradient(rollout: Rollout, objective: Objective) -> bool:
    if not objective.needs_advantage or ADVANTAGE in rollout.per_token:
        return True
    turns = [node for node in rollout.tree.paths if node != ROOT]
    by_turn = rollout.per_turn[ADVANTAGE][turns]
    by_row = rollout.per_row[ADVANTAGE][rollout.tree.leaves]
    return bool(by_turn.any() or by_row.any())


def _row_sizes(tree: Tree, turns_once: bool) -> _RowSizes:
    tokens, runs, turns = np.zeros((3, len(tree.parent)), int)
    has_tokens = {node: tree.sampled[tree.span(node)].any() for node in tree.paths}
    for leaf, trained in rows.trained_turns(tree, turns_once=turns_once).items():
        mask = rows.row_mask(tree, trained)
        tokens[leaf] = mask.sum()
        runs[leaf] = np.count_nonzero(np.diff(mask, prepend=False) & mask)
        turns[leaf] = sum(has_tokens[node] for node in trained)
    return _RowSizes(tokens, runs, turns)


def _row_weights(sizes: Sequence[_RowSizes], aggregation: str, width: int) -> list[np.ndarray]:
    """`estimators.token_weights` by row. For "turn-mean", the loss divides by a turn's tokens."""
    all_tokens = sum(size.tokens.sum() for size in sizes)
    all_rows = sum(np.count_nonzero(size.tokens) for size in sizes)
    all_runs = sum(size.runs.sum() for size in sizes)
    weights = []
    for size in sizes:
        divisor = {
            "token-mean": all_tokens,
            "seq-mean-token-mean": all_rows * size.tokens,
            "seq-mean-token-sum": all_rows,
            "seq-mean-token-sum-norm": width,
            "turn-mean": all_runs,
        }[aggregation]
        weights.append(np.ones(len(size.tokens)) / np.maximum(divisor, 1))
    return weights


def _token_columns(
    rollouts: Sequence[Rollout],
    origins: Sequence[packing.Origins],
    objective: Objective,
    sizes: Sequence[_RowSizes],
) -> dict[str, list[np.ndarray]]:
    """The batch's columns that the objective reads, each cut into the micro-batches."""
    tokens = [origin.token for origin in origins]
    nodes = [origin.node for origin in origins]
    columns = {"sampler": packing.gather([x.tree.logprobs for x in rollouts], tokens)}
    for name in sorted(objective.columns):
        levels = []
        if name in rollouts[0].per_turn:
            by_turn = [x.per_turn[name] for x in rollouts]
            if name == ADVANTAGE and objective.turns_once:
                by_turn = [x.turn_advantages() for x in rollouts]
            levels.append(packing.gather(by_turn, nodes))
        if name in rollouts[0].per_token:
            levels.append(packing.gather([x.per_token[name] for x in rollouts], tokens))
        if levels:
            columns[name] = [sum(parts[1:], parts[0]) for parts in zip(*levels, strict=True)]
    if "value_weight" in objective.columns:
        if "value_target" in rollouts[0].per_token:
            all_tokens = sum(size.tokens.sum() for size in sizes)
            weights = [x.tree.sampled / max(all_tokens, 1) for x in rollouts]
        else:
            all_turns = sum(size.turns.sum() for size in sizes)
            weights = [_turn_starts(x.tree) / max(all_turns, 1) for x in rollouts]
        columns["value_weight"] = packing.gather(weights, tokens)
        if "value_target" not in columns:
            zeros = [np.zeros_like(part) for part in columns["value_weight"]]
            columns |= {"value_target": zeros, "value_weight": zeros}
    return columns


def _turn_starts(tree: Tree) -> np.ndarray:
    """[T] True at the first token that each turn sampled."""
    starts = np.zeros(len(tree.tokens), bool)
    for node in tree.paths:
        starts[tree.sampled_places(node)[:1]] = True
    return starts


def _width(packed: Packed, response_limit: int) -> int:
    """It follows from the sequence's length, so that each length is compiled once."""
    length = packed.tokens.shape[-1]
    needed = packed.column.max() + 1
    return min(response_limit, length) if needed <= response_limit else length
