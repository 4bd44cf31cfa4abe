"""Plain warnings about a run, from its metrics."""

import math
import statistics
from collections.abc import Iterator

from agentrl_jax.report.loading import Run

_EQUAL_TREES, _CUT_OFF, _BROKEN_FORMAT = 0.9, 0.2, 0.5
_COLLAPSE = 0.1  # Of the entropy at the start.
_GAP = {"float32": 1e-4, "bfloat16": 0.1}
_LIMITS = {
    "end_out_of_turns": "--max_turns",
    "end_turn_limit": "--max_turn_tokens",
    "end_response_limit": "--max_response_tokens",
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

    def level(name: str, steps: slice = slice(-window, None)) -> float:
        values = [x for record in run.records[steps] if (x := record.get(name)) is not None]
        return statistics.fmean(values) if values else math.nan

    if (equal := level("equal_reward_trees")) >= _EQUAL_TREES:
        yield (
            f"Equal rewards: in {equal:.0%} of the recent trees all paths scored alike, at a mean "
            f"of {level('reward'):.2f}. Outcomes then teach nothing. If that is low, warm-start; "
            "if it is high, use harder tasks."
        )
    if (now := level("entropy")) < _COLLAPSE * (first := level("entropy", slice(window))):
        yield (
            f"Entropy collapse: from {first:.3g} to {now:.3g} per token, so paths hardly differ. "
            "Unless the task is solved, lower --learning_rate or set --kl_weight."
        )
    dtype = run.flags.get("dtype", "bfloat16")
    if (gap := level("logprob_gap")) > _GAP[dtype]:
        yield (
            f"Sampler-to-trainer gap: their log-probabilities differ by {gap:.2g} per token, which "
            f"is more than rounding in {dtype} explains. On an accelerator, run "
            "`make check-accelerator`."
        )
    cut = {limit: share for name, limit in _LIMITS.items() if (share := level(name)) > 0}
    if sum(cut.values()) > _CUT_OFF:
        yield (
            f"Cut-off episodes: {sum(cut.values()):.0%} of the recent paths reached a limit, "
            f"mostly {max(cut, key=cut.__getitem__)}."
        )
    if (broken := level("format_failures")) > _BROKEN_FORMAT:
        yield f"Broken format: in {broken:.0%} of the recent paths. Warm-start with `agentrl sft`."
    for name, message in _FAULTS.items():
        if steps := [record["step"] for record in run.records if record.get(name)]:
            yield f"{message.format(sum(run.values(name)))}, last in step {steps[-1]}."
