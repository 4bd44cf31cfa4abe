"""A step's rollouts, and the named columns that credit and scoring add to them."""

import collections
import dataclasses
import html
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agentrl_jax.agents.program import POLICY
from agentrl_jax.base.arguments import expect, wrong_type
from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import Episode
from agentrl_jax.envs.reward import Score
from agentrl_jax.estimators.call_credit import CALL_REWARD, HAS_CALL_REWARD
from agentrl_jax.models.layers.truncation import NO_TRUNCATION, Truncation
from agentrl_jax.rollout.starts import Start, start_at
from agentrl_jax.runs.drawing import printable, tree_html
from agentrl_jax.tree.tree import Decode, Tree
from agentrl_jax.tree.turns import ROOT

Columns = Mapping[str, np.ndarray]
ADVANTAGE = "advantage"  # A token's is the sum of the columns of this name on all three levels.
_LEVELS = ("per_token", "per_turn", "per_row")
_TREES_DRAWN = 8


class Failure(NamedTuple):
    """Why an episode has no score, and the score of a wrong one, which is reported in its place."""

    error: str
    wrong_score: Score


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Rollout:
    """One task's tree, with what is known about it.

    Attributes:
      task: what the paths were asked.
      tree: the turns and their tokens.
      episodes: by leaf, the path as a reward function sees it.
      scores: by leaf, the environment's score. A leaf with a failure has none.
      per_token: columns of [T] values, in the order of the tree's tokens.
      per_turn: columns of [N] values, by node.
      per_row: columns of [N] values, of which only those at the leaves are read.
      decode: turns token ids into text.
      failures: by leaf, the `error` of a tool, a world or a reward. A sampler takes these leaves
        out of the tree.
      roles: the names of the roles that `Turns.role` numbers.
    """

    task: Task
    tree: Tree
    episodes: Mapping[int, Episode]
    scores: Mapping[int, Score]
    per_token: Columns = dataclasses.field(default_factory=dict)
    per_turn: Columns = dataclasses.field(default_factory=dict)
    per_row: Columns = dataclasses.field(default_factory=dict)
    decode: Decode | None = None
    failures: Mapping[int, Failure] = dataclasses.field(default_factory=dict)
    roles: tuple[str, ...] = (POLICY,)

    def turns_of(self, role: str) -> list[int]:
        """The nodes in which a role spoke."""
        number = self.roles.index(role)
        turns = [node for node in self.tree.paths if node != ROOT]
        return [node for node in turns if self.tree.data["role"][node] == number]

    def start_at(self, node: int, tokens: int = 0) -> Start:
        """The `Start` of a path that repeats this tree's up to `node`, and samples that turn anew.

        Args:
          node: a turn on whose path the policy has sampled every reply.
          tokens: how many of the turn's own sampled tokens are kept, for a fork inside it.
        """
        return start_at(self.tree, node, tokens)

    def with_prompt_of(self, other: "Rollout") -> "Rollout":
        """These paths as if they had followed the task and the prompt of `other`.

        `tree.logprobs` stay those of sampling, and columns per token are dropped.
        """
        nodes = self.tree.nodes() | {ROOT: other.tree.nodes()[ROOT]}
        tree = Tree.build(nodes, len(self.tree.parent))
        return dataclasses.replace(self, task=other.task, tree=tree, per_token={})

    def call_rewards(self) -> dict[int, float]:
        """By node, the rewards that were given to single calls."""
        notes = self.tree.annotations
        if HAS_CALL_REWARD not in notes:
            return {}
        rewarded = [node for node in self.tree.paths if notes[HAS_CALL_REWARD][node]]
        return {node: float(notes[CALL_REWARD][node]) for node in rewarded}

    def turn_advantages(self) -> np.ndarray:
        """[N] each turn's advantage, plus the mean of those of the rows that have it."""
        totals, counts = np.zeros((2, len(self.tree.parent)), np.float32)
        for leaf in self.tree.leaves:
            path = list(self.tree.paths[leaf])
            totals[path] += self.per_row[ADVANTAGE][leaf]
            counts[path] += 1
        return self.per_turn[ADVANTAGE] + totals / np.maximum(counts, 1)

    def described(self) -> dict[str, Any]:
        """The tree as JSON, with its text, and its credit if it has been given."""
        nodes = self.tree.described(self.decode)["nodes"]
        call_rewards = self.call_rewards()
        for node in nodes:
            if episode := self.episodes.get(node["id"]):
                node["reward"] = float(self.tree.reward[node["id"]])
                node["end"] = episode.end
            if score := self.scores.get(node["id"]):
                node["score"] = dataclasses.asdict(score)
            if len(self.roles) > 1 and node["id"] != ROOT:
                node["role"] = self.roles[self.tree.data["role"][node["id"]]]
            if node["id"] in call_rewards:
                node["call_reward"] = call_rewards[node["id"]]
        if "value" in self.per_turn:
            advantages = self.turn_advantages()
            for node in nodes:
                node["value"] = float(self.per_turn["value"][node["id"]])
                node["advantage"] = float(advantages[node["id"]]) + self._by_token(node["id"])
        return {
            "question": self.task.question,
            "answers": list(self.task.answers),
            "nodes": nodes,
            "failures": [failure.error for failure in self.failures.values()],
        }

    def __repr__(self) -> str:
        return f"Rollout({printable(self.task.question)[:60]!r}, {self.tree!r})"

    def _repr_html_(self) -> str:
        return tree_html(self.described())

    def _by_token(self, node: int) -> float:
        """The mean of the advantages that a turn's tokens have by themselves."""
        if ADVANTAGE not in self.per_token:
            return 0.0
        values = self.tree.at_sampled(node, self.per_token[ADVANTAGE]).tolist()
        return statistics.fmean(values or [0])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Batch:
    """The rollouts of one step. `batch[i]` is that of the i-th task.

    Attributes:
      rollouts: one per task.
      metrics: numbers by name, about the rollouts and what has been done to them.
      counts: the totals of events and tokens behind the metrics.
      temperature: at which the tokens were sampled. The learner scores them at the same.
      response_limit: the most tokens that a response could have had.
      capacity: how many trees were asked for. Credit pads to it, so that it compiles once.
      truncation: the sampler's top-k and top-p, for which the learner's gradient allows.
    """

    rollouts: tuple[Rollout, ...]
    metrics: dict[str, Any]
    counts: collections.Counter[str]
    temperature: float
    response_limit: int
    capacity: int = 0
    truncation: Truncation = NO_TRUNCATION

    def __len__(self) -> int:
        return len(self.rollouts)

    def __iter__(self) -> Iterator[Rollout]:
        return iter(self.rollouts)

    def __getitem__(self, index: int) -> Rollout:
        return self.rollouts[index]

    @property
    def trees(self) -> list[Tree]:
        return [rollout.tree for rollout in self.rollouts]

    def with_rollouts(self, rollouts: Iterable[Rollout]) -> "Batch":
        """The batch with these rollouts in place of its own, such as some of them."""
        rollouts = tuple(rollouts)
        for rollout in rollouts:
            expect("rollouts", rollout, Rollout, "items of a batch, such as batch[0]")
        return dataclasses.replace(self, rollouts=rollouts)

    def with_trees(self, trees: Sequence[Tree]) -> "Batch":
        """The batch with one new tree for each rollout. Columns stay as they are."""
        pairs = self._paired_with(trees, "trees")
        for _, tree in pairs:
            expect("trees", tree, Tree, "trees, such as those of batch.trees")
        return self.with_rollouts(dataclasses.replace(old, tree=tree) for old, tree in pairs)

    def with_metrics(self, **metrics: float) -> "Batch":
        """The batch with these metrics added or replaced. Each is one number."""
        plain = {name: _as_number(value, name) for name, value in metrics.items()}
        return dataclasses.replace(self, metrics=self.metrics | plain)

    def with_column(self, level: str, name: str, values: Sequence[np.ndarray]) -> "Batch":
        """The batch with a column added or replaced.

        Args:
          level: "per_token", "per_turn" or "per_row".
          name: the column's.
          values: one array for each rollout, with the shape that `Rollout` gives for the level.
        """
        if level not in _LEVELS:
            raise wrong_type("level", f"one of {', '.join(_LEVELS)}", level)
        rollouts = []
        for i, (rollout, column) in enumerate(self._paired_with(values, "values")):
            tree = rollout.tree
            wanted = np.shape(tree.tokens if level == "per_token" else tree.parent)
            if np.shape(column) != wanted:
                raise UsageError(
                    f"`values` has the shape {np.shape(column)} for rollout {i}, "
                    f"whose {level} columns have the shape {wanted}."
                )
            change: Any = {level: {**getattr(rollout, level), name: column}}
            rollouts.append(dataclasses.replace(rollout, **change))
        return self.with_rollouts(rollouts)

    def _paired_with(self, items: Iterable[Any], argument: str) -> list[tuple[Rollout, Any]]:
        items = list(items)
        if len(items) != len(self):
            raise UsageError(
                f"`{argument}` needs one item for each of the {len(self)} rollouts, "
                f"and has {len(items)}."
            )
        return list(zip(self.rollouts, items, strict=True))

    def __repr__(self) -> str:
        paths = sum(len(tree.leaves) for tree in self.trees)
        tokens = self.counts["sampled_tokens"]
        reward = self.metrics.get("reward", float("nan"))
        return f"Batch({len(self)} trees, {paths} paths, {tokens} sampled tokens, {reward=:.3f})"

    def _repr_html_(self) -> str:
        parts = [f"<p><code>{html.escape(repr(self))}</code></p>"]
        for i, rollout in enumerate(self.rollouts[:_TREES_DRAWN]):
            tag = "<details open>" if i == 0 else "<details>"
            summary = f"<summary>{html.escape(repr(rollout))}</summary>"
            parts.append(f"{tag}{summary}{rollout._repr_html_()}</details>")
        if len(self) > _TREES_DRAWN:
            parts.append(f"<p>{len(self) - _TREES_DRAWN} more. Index the batch to see one.</p>")
        return "".join(parts)


def _as_number(value: Any, name: str) -> Any:
    """Metrics are logged as JSON, which cannot hold the scalars of NumPy and JAX."""
    if np.ndim(value):
        raise wrong_type(name, "one number", value)
    return value.item() if hasattr(value, "item") else value
