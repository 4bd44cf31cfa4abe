"""Plain warnings about a run, from its metrics."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agentrl_jax.report.loading import Run

Records = Sequence[Mapping[str, Any]]

# The settings of training that the warnings name.
ADVISED_SETTINGS = {
    "kl_weight",
    "learning_rate",
    "max_response_tokens",
    "max_turn_tokens",
    "max_turns",
}
_EQUAL_TREES = 0.9
_CUT_OFF = 0.2
_BROKEN_FORMAT = 0.5
_COLLAPSE = 0.1  # Of the entropy at the start.
_GAP = {"float32": 1e-4, "bfloat16": 0.1}
_LIMITS = {
    "end_out_of_turns": "`max_turns`",
    "end_turn_limit": "`max_turn_tokens`",
    "end_response_limit": "`max_response_tokens`",
    "end_context_full": "the model's context",
}
_FAULTS = {
    "tool_failures": "Failing tools: {:,} calls failed or timed out",
    "scorer_failures": "Failing reward: {:,} episodes were left unscored",
    "skipped_updates": "Skipped updates: {:,} gradients were not finite",
    "overlong_prompts": "Overlong prompts: {:,} were passed over",
}


def symptoms(run: Run) -> Iterator[str]:
    """Levels are means over the last tenth of the steps, or five. Faults count over all."""
    window = max(len(run.records) // 10, 5)
    early = run.records[:window]
    recent = run.records[-window:]
    yield from _equal_rewards(recent)
    yield from _entropy_collapse(early, recent)
    yield from _logprob_gap(recent, run.settings.get("dtype", "bfloat16"))
    yield from _cut_off_episodes(recent)
    yield from _broken_format(recent)
    yield from _faults(run)


def _level(records: Records, name: str) -> float:
    """A metric's mean. Without values it is NaN, which passes no threshold."""
    values = [record[name] for record in records if record.get(name) is not None]
    return statistics.fmean(values) if values else math.nan


def _equal_rewards(recent: Records) -> Iterator[str]:
    share = _level(recent, "equal_reward_trees")
    if share >= _EQUAL_TREES:
        yield (
            f"Equal rewards: in {share:.0%} of the recent trees all paths scored alike, at a mean "
            f"of {_level(recent, 'reward'):.2f}. Outcomes then teach nothing. If that is low, "
            "warm-start; if it is high, use harder tasks."
        )


def _entropy_collapse(early: Records, recent: Records) -> Iterator[str]:
    before = _level(early, "entropy")
    now = _level(recent, "entropy")
    if now < _COLLAPSE * before:
        yield (
            f"Entropy collapse: from {before:.3g} to {now:.3g} per token, so paths hardly differ. "
            "Unless the task is solved, lower `learning_rate` or set `kl_weight`."
        )


def _logprob_gap(recent: Records, dtype: str) -> Iterator[str]:
    gap = _level(recent, "logprob_gap")
    if gap > _GAP[dtype]:
        yield (
            f"Sampler-to-trainer gap: their log-probabilities differ by {gap:.2g} per token, which "
            f"is more than rounding in {dtype} explains. On an accelerator, run "
            "`make check-accelerator`."
        )


def _cut_off_episodes(recent: Records) -> Iterator[str]:
    shares = {limit: _level(recent, metric) for metric, limit in _LIMITS.items()}
    reached = {limit: share for limit, share in shares.items() if share > 0}
    total = sum(reached.values())
    if total > _CUT_OFF:
        mostly = max(reached, key=lambda limit: reached[limit])
        yield f"Cut-off episodes: {total:.0%} of the recent paths reached a limit, mostly {mostly}."


def _broken_format(recent: Records) -> Iterator[str]:
    share = _level(recent, "format_failures")
    if share > _BROKEN_FORMAT:
        yield f"Broken format: in {share:.0%} of the recent paths. Warm-start with `agentrl sft`."


def _faults(run: Run) -> Iterator[str]:
    for metric, message in _FAULTS.items():
        steps = [record["step"] for record in run.records if record.get(metric)]
        if steps:
            yield f"{message.format(sum(run.values(metric)))}, last in step {steps[-1]}."
