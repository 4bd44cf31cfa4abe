"""Growing a step's trees: under its schedule, and again for those that a filter drops."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.agents.rules import Rules
from agentrl_jax.data.tasks import Task
from agentrl_jax.estimators import groups
from agentrl_jax.methods.method import Method
from agentrl_jax.rollout.growing import Rollout
from agentrl_jax.training import shaping
from agentrl_jax.training.stream import draw

Grow = Callable[[Sequence[Task], int], tuple[list[Rollout], collections.Counter[str]]]
_RESAMPLES = 2  # Of a group that neither succeeds nor abstains, in the late stage.


class Collected(NamedTuple):
    """The rollouts to train on, all that were `grown`, and the place after their tasks."""

    kept: list[Rollout]
    grown: list[Rollout]
    counts: collections.Counter[str]
    position: int


def scheduled(rules: Rules, method: Method, step: int) -> Rules:
    schedule = method.schedule
    if schedule.caps:
        rules = rules.capped(max_turns=groups.turn_cap(schedule.caps, schedule.cap_steps, step))
    if schedule.steps_per_turn:
        rules = rules.capped(cut_after=1 + step // schedule.steps_per_turn)
    return rules


def collect(
    grow: Grow,
    rules: Rules,
    stream: Callable[[int], Task],
    method: Method,
    memory: Mapping[str, Any],
    *,
    step: int,
    position: int,
    size: int,
) -> Collected:
    """`grow(tasks, wave)` samples differently in each wave."""
    edits, grown, counts = method.edits, list[Rollout](), collections.Counter[str]()

    def wave(tasks: Sequence[Task]) -> list[Rollout]:
        rollouts, own = grow(tasks, counts["waves"])
        counts.update(own, waves=1)
        grown.extend(rollouts)
        return rollouts

    def fitting(at: int) -> Task | None:
        return task if rules.fits(task := stream(at)) else None

    hint = f"Prompts may have {rules.longest_prompt} tokens; see --max_prompt_tokens."
    drops, kept = edits.refills is not None and step > edits.refill_after, list[Rollout]()
    for _ in range(1 + drops * (edits.refills or 0)):
        if len(kept) < size:
            tasks, after = draw(fitting, position, size, hint)
            counts["overlong_prompts"], position = (
                counts["overlong_prompts"] + after - position - size,
                after,
            )
            kept = (kept + [r for r in wave(tasks) if not drops or _is_varied(r)])[:size]
    for _ in range(_RESAMPLES * shaping.is_late(method.rewards, memory)):
        if lost := [i for i, rollout in enumerate(kept) if _is_lost(rollout)]:
            for i, rollout in zip(lost, wave([kept[i].task for i in lost]), strict=True):
                kept[i] = rollout
    if method.rewards.shaping != "none" or method.rewards.length_buffer:
        kept = shaping.shaped(kept, method.rewards, rules.limits.max_response_tokens, memory)
    rewards = [rollout.tree.reward[list(rollout.scores)].tolist() for rollout in kept]
    chosen = groups.most_varied(rewards, edits.keep_fraction)
    return Collected([kept[i] for i in chosen], grown, counts, position)


def _is_varied(rollout: Rollout) -> bool:
    """A group of one stays too."""
    return len({score.reward for score in rollout.scores.values()}) > 1 or len(rollout.scores) == 1


def _is_lost(rollout: Rollout) -> bool:
    return not any(score.f1 > 0 or shaping.abstains(score) for score in rollout.scores.values())
