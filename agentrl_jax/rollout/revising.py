"""Taking back some of what a turn has sampled, before the environment sees it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

_LEAST_SIGNAL = 1e-3  # The scaling gives one token 0, which would be the turn's geometric mean too.


@dataclasses.dataclass(frozen=True)
class Revising:
    """Two rules on M, a token's entropy scaled to [0, 1] within its path so far.

    They follow T²PO (arXiv 2605.02178), whose M also has a term of confidence, of unknown weight.
    Ours has only the entropy, over the ten likeliest tokens and the sampled one.

    Attributes:
      least_tokens: that a turn may think undisturbed.
      window: the last steps |M(j) − M(j−1)| that are averaged.
      flatness: under this mean, the thinking has stalled.
      most_tokens: after which it counts as stalled in any case.
      sameness: a turn repeats the last if their geometric means of M differ by less than this.
      resamples: how often a turn that repeats is sampled again.
    """

    least_tokens: int
    window: int
    flatness: float
    most_tokens: int
    sameness: float
    resamples: int

    def stall(self, earlier: Sequence[Sequence[float]], own: Sequence[float]) -> int | None:
        """After how many of its tokens a turn has stalled, if it has.

        Args:
          earlier: the entropies of each earlier turn of the path.
          own: those of this turn. No token's verdict depends on a later one.
        """
        path = np.concatenate([*earlier, own])
        spread = (np.maximum.accumulate(path) - np.minimum.accumulate(path))[-len(own) :]
        travelled = np.concatenate([[0], np.cumsum(np.abs(np.diff(own)))])
        counts = np.arange(max(self.least_tokens, self.window + 1), len(own) + 1)
        in_window = travelled[counts - 1] - travelled[counts - 1 - self.window]
        is_flat = in_window < self.flatness * self.window * spread[counts - 1]
        first = min([*counts[is_flat][:1].tolist(), self.most_tokens])
        return first if first <= len(own) else None

    def repeats(self, earlier: Sequence[Sequence[float]], own: Sequence[float]) -> bool:
        """Whether a finished turn is too like the one before it. The arguments are as above."""
        if not earlier:
            return False
        path = np.concatenate([*earlier, own])
        if path.min() == path.max():
            return False

        def geometric_mean(entropies: Sequence[float]) -> float:
            scaled = (np.asarray(entropies) - path.min()) / np.ptp(path)
            return float(np.exp(np.log(np.maximum(scaled, _LEAST_SIGNAL)).mean()))

        return 0 < abs(geometric_mean(own) - geometric_mean(earlier[-1])) < self.sameness
