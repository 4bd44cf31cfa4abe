"""The metrics of one update, and of a step's updates together."""

import math
from collections.abc import Mapping, Sequence

from agentrl_jax.learner.minibatch import MiniBatch
from agentrl_jax.learner.update import Sums
from agentrl_jax.models.usage import Usage

Metrics = dict[str, float]
TOTALS = ("updates", "skipped_trees", "skipped_updates", "packed_tokens")
_PER_UPDATE = ("loss", "grad_norm", "kl", "value_loss")
_WITHOUT_TOKENS: Metrics = {
    "loss": 0.0,
    "grad_norm": 0.0,
    "kl": 0.0,
    "clip_fraction": 0.0,
    "approx_kl": math.nan,
    "logprob_gap": math.nan,
    **dict.fromkeys(TOTALS, 0),
    "tokens_saved": 0.0,
    "merged_tokens": 0.0,
    "packing_overhead": 0.0,
}


def update_metrics(minibatch: MiniBatch, sums: Sequence[Sums], applied: Mapping) -> Metrics:
    """From the sums of each micro-batch, and what the optimiser's step reported."""
    metrics = dict(_WITHOUT_TOKENS)
    metrics["loss"] = sum((float(part.loss) for part in sums), 0.0)
    for name in sums[0].parts if sums else ():
        metrics[name] = sum(float(part.parts[name]) for part in sums)
    for name in sums[0].over_tokens if sums else ():
        total = sum(float(part.over_tokens[name]) for part in sums)
        metrics[name] = total / max(_weight(name, minibatch), 1)
    if usages := [part.usage for part in sums if part.usage]:
        metrics |= Usage(*map(sum, zip(*usages, strict=True))).metrics()
    metrics["grad_norm"] = float(applied["grad_norm"])
    metrics["updates"] = 1
    metrics["skipped_updates"] = int(applied["skipped_updates"])
    metrics["skipped_trees"] = minibatch.skipped_trees
    metrics["packed_tokens"] = minibatch.packed_tokens
    if minibatch.flat_tokens:
        metrics["tokens_saved"] = 1 - minibatch.packed_tokens / minibatch.flat_tokens
        metrics["merged_tokens"] = 1 - minibatch.distinct_tokens / minibatch.tree_tokens
        metrics["packing_overhead"] = minibatch.padded_tokens / minibatch.distinct_tokens - 1
    return metrics


def combined(minibatches: Sequence[MiniBatch], records: Sequence[Metrics]) -> Metrics:
    """The metrics of several updates: totals of counts, and otherwise weighted means."""
    metrics = dict(_WITHOUT_TOKENS)
    for name in dict.fromkeys(name for record in records for name in record):
        weighted = [
            (_weight(name, minibatch), record[name])
            for minibatch, record in zip(minibatches, records, strict=True)
            if name in record and _weight(name, minibatch)
        ]
        if name in TOTALS:
            metrics[name] = sum(record[name] for record in records)
        elif weighted:
            total = sum(weight * value for weight, value in weighted)
            metrics[name] = total / sum(weight for weight, _ in weighted)
    return metrics


def _weight(name: str, minibatch: MiniBatch) -> int:
    """How many things the metric is a mean over."""
    if name in _PER_UPDATE:
        return 1
    if name == "tokens_saved":
        return minibatch.flat_tokens
    if name == "merged_tokens":
        return minibatch.tree_tokens
    if name == "packing_overhead":
        return minibatch.distinct_tokens
    if name == "clip_fraction":  # The tokens of skipped trees are known not to be clipped.
        return minibatch.trained_tokens
    return minibatch.trained_tokens - minibatch.skipped_tokens
