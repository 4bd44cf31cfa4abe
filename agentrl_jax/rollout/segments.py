"""Writing a turn's current segment: sampled tokens, given ones, and taking some back."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from agentrl_jax.agents.program import Sample
from agentrl_jax.rollout.revising import Revising
from agentrl_jax.rollout.starts import GIVEN
from agentrl_jax.rollout.stopping import StopAutomaton
from agentrl_jax.rollout.turn import Drawn, Turn
from agentrl_jax.text import thinking
from agentrl_jax.text.chat import Chat
from agentrl_jax.text.stops import STOPPED

_HEAD = 20  # The positions of a turn that `Turns.head_entropy` covers.
_LEAD_TOKENS = 8  # Within so many before a turn, a template may have opened its thinking.


def begin(turn: Turn, request: Sample, stops: StopAutomaton) -> None:
    turn.request = request
    turn.budget = request.budget
    turn.segment_start = len(turn.node.tokens)
    turn.stop_state = stops.first_state(request.stops)
    turn.stop_strings = request.stop_strings
    turn.entropies = []


def has_ended(turn: Turn) -> bool:
    return turn.stop_state == STOPPED or not turn.budget


def add_drawn(turn: Turn, drawn: Drawn) -> None:
    if turn.is_trained:
        if drawn.top_entropies:
            positions_left = max(_HEAD - turn.node.sampled.count(True), 0)
            so_far = turn.node.data.get("head_entropy", 0)
            turn.node.data["head_entropy"] = so_far + sum(drawn.top_entropies[:positions_left])
        turn.node.add_sampled(drawn.tokens, drawn.logprobs)
        turn.entropies += drawn.top_entropies
    else:
        turn.node.add_given(drawn.tokens)
    turn.budget -= len(drawn.tokens)
    turn.stop_state = drawn.stop_state


def add_given(turn: Turn, tokens: Sequence[int], stops: StopAutomaton, *, trained: bool) -> None:
    """Appends tokens as if they had been drawn, up to a stop or the budget."""
    kept = stops.as_drawn(turn, tokens[: turn.budget])
    if trained and turn.is_trained:  # No sampler has scored them.
        turn.node.add_sampled(kept.tokens, [math.nan] * len(kept.tokens))
    else:
        turn.node.add_given(kept.tokens)
    turn.budget -= len(kept.tokens)
    turn.stop_state = kept.stop_state


def take_from_start(turn: Turn, chat: Chat | None) -> Any:
    """What the path's `Start` gives for this segment, if anything. It is used up."""
    start = turn.start
    if start is None:
        return None
    if start.replies:
        reply, *later = start.replies
        turn.start = dataclasses.replace(start, replies=later)
        if reply is not None:
            turn.node.annotations[GIVEN] = 1.0
        return reply
    turn.start = dataclasses.replace(start, opening=())
    turn.is_last = start.single_turn
    if isinstance(start.opening, str):
        assert chat
        return chat.encode(start.opening)
    return start.opening


def revise(turn: Turn, rules: Revising, stops: StopAutomaton, chat: Chat) -> str | None:
    """Closes thinking that has stalled, or discards a repeat. Returns the event, if it did."""
    if not turn.entropies:
        return None
    earlier = [before.entropies for before in turn.path()[:-1] if before.entropies]
    is_untouched = all(turn.node.sampled[turn.segment_start :])
    kept = rules.stall(earlier, turn.entropies) if is_untouched else None
    if kept and _is_thinking(turn, kept, chat):
        _rewind(turn, kept, stops)
        add_given(turn, chat.encode(thinking.CLOSE), stops, trained=False)
        return "closed_thoughts"
    may_resample = has_ended(turn) and turn.resamples < rules.resamples
    if may_resample and rules.repeats(earlier, turn.entropies):
        turn.resamples += 1
        _rewind(turn, 0, stops)
        return "resampled_turns"
    return None


def _is_thinking(turn: Turn, count: int, chat: Chat) -> bool:
    """After so many tokens of its segment."""
    lead = turn.seen[-1].node.tokens[-_LEAD_TOKENS:] if turn.seen else []
    before = [*lead, *turn.node.tokens[: turn.segment_start]][-_LEAD_TOKENS:]
    own = turn.node.tokens[turn.segment_start : turn.segment_start + count]
    return thinking.is_unfinished(chat.decode([*before, *own]))


def _rewind(turn: Turn, count: int, stops: StopAutomaton) -> None:
    """Keeps the first `count` tokens of the segment, which must all have been drawn."""
    assert turn.request
    node, first = turn.node, turn.segment_start
    tokens, logprobs = node.tokens[first:][:count], node.logprobs[first:][:count]
    entropies = turn.entropies[:count]
    del node.tokens[first:], node.sampled[first:], node.logprobs[first:]
    node.data.pop("head_entropy", None)
    begin(turn, turn.request, stops)
    drawn = stops.as_drawn(turn, tokens)
    add_drawn(turn, drawn._replace(logprobs=logprobs, top_entropies=entropies))
    turn.rewinds += 1
