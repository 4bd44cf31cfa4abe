"""Prints the mean rewards in two files of predictions, and the paired gain with a 95% interval."""

import json
import sys
from pathlib import Path

import numpy as np
from scipy import stats

before, after = ([json.loads(x) for x in Path(f).read_text().splitlines()] for f in sys.argv[1:])
for source in sorted({record["source"] for record in before}):
    old, new = (
        np.array([x["scores"]["reward"] for x in records if x["source"] == source])
        for records in (before, after)
    )
    low, high = stats.ttest_rel(new, old).confidence_interval()
    gain = f"{(new - old).mean():+.2f} ({low:+.2f} to {high:+.2f})"
    print(f"{source}, {len(old)} tasks: {old.mean():.2f} before, {new.mean():.2f} after, {gain}")
