"""Paths that begin with replies which the policy does not sample."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs.environment import Move
from agentrl_jax.tree.tree import Tree
from agentrl_jax.tree.turns import ROOT

GIVEN = "given"  # The annotation that is 1 for a turn whose whole reply came from a `Start`.
_REPLIES = "token ids, text, a Move, a function of the messages, or None"


@dataclasses.dataclass(frozen=True)
class Start:
    """How one path begins. Its replies are played as if they had been sampled, so their tools run.

    `Start()` is an ordinary chain. Text, moves and functions need an environment with its own
    prompt, and token ids work in any. Whatever passes a stop or a limit is cut off.

    Attributes:
      replies: one for each of the path's first turns. Each is a list of token ids, text, a `Move`,
        or a function such as an `Expert`, which gets the messages so far and returns text. None
        leaves that turn to the policy. A turn with a reply gets the annotation "given".
      opening: token ids or text with which the turn after those begins. The policy finishes it.
      trained: whether the given tokens count in the loss. Otherwise they are only context.
      single_turn: whether the path is cut, and not scored, if it goes on after that next turn.
    """

    replies: Sequence[Any] = ()
    opening: Sequence[int] | str = ()
    trained: bool = False
    single_turn: bool = False


def as_starts(starts: Any, tasks: int, most_paths: int, vocab_size: int) -> list[list[Start]]:
    """Checks the argument `starts` of `Sampler.grow`."""
    if not isinstance(starts, list | tuple) or len(starts) != tasks:
        raise UsageError(f"`starts` needs one list of Start objects for each of the {tasks} tasks.")
    for of_tree in starts:
        if not isinstance(of_tree, list | tuple) or not all(isinstance(x, Start) for x in of_tree):
            raise UsageError(f"`starts` must hold lists of Start objects, not {of_tree!r:.60}.")
        if not 1 <= len(of_tree) <= most_paths:
            raise UsageError(
                f"`starts` gives a tree {len(of_tree)} paths. It may have from 1 to {most_paths}, "
                "as the method's own trees may."
            )
        for start in of_tree:
            _check(start, vocab_size)
    return [list(of_tree) for of_tree in starts]


def start_at(tree: Tree, node: int, tokens: int) -> Start:
    """See `Rollout.start_at`."""
    if node == ROOT or node not in tree.paths:
        raise UsageError(f"`node={node}` is no turn of this tree.")
    if not 0 <= tokens <= tree.sampled_counts[node]:
        raise UsageError(f"`tokens={tokens}`: that turn sampled {tree.sampled_counts[node]}.")
    replies = []
    for earlier in tree.paths[node][1:-1]:
        if not tree.sampled_counts[earlier]:
            raise UsageError("A path cannot be repeated past a turn that was frozen or given.")
        replies += _segments(tree, earlier)
    for segment in _segments(tree, node):
        if tokens <= len(segment):
            return Start(replies, opening=segment[:tokens])
        replies.append(segment)
        tokens -= len(segment)
    return Start(replies)


def _segments(tree: Tree, node: int) -> list[list[int]]:
    """The runs of tokens that a turn sampled."""
    return [tokens for is_sampled, tokens in tree.runs(node) if is_sampled]


def _check(start: Start, vocab_size: int) -> None:
    def is_tokens(given: Any) -> bool:
        is_list = isinstance(given, list | tuple)
        return is_list and all(isinstance(x, int) and 0 <= x < vocab_size for x in given)

    if not isinstance(start.replies, list | tuple):
        raise UsageError(f"A Start's replies must be a list, not {start.replies!r:.60}.")
    for reply in start.replies:
        is_other = reply is None or isinstance(reply, str | Move) or callable(reply)
        if not is_other and not is_tokens(reply):
            raise UsageError(f"A Start's reply must be {_REPLIES}, not {reply!r:.60}.")
    if not isinstance(start.opening, str) and not is_tokens(start.opening):
        raise UsageError(f"A Start's opening must be token ids or text, not {start.opening!r:.60}.")
