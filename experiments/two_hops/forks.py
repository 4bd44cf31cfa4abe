"""Counts the branches that start below the prompt, in the logged trees of a study.

python experiments/two_hops/forks.py out/two_hops/study
"""

import collections
import json
import sys
from pathlib import Path

from agentrl_jax.tree.turns import ROOT


def branches_below_the_prompt(tree):
    """Each turn with n children has had n − 1 branches."""
    parents = [node["parent"] for node in tree["nodes"] if node["parent"] not in (None, ROOT)]
    return sum(children - 1 for children in collections.Counter(parents).values())


def main(study):
    by_arm = collections.defaultdict(list)
    for file in sorted(Path(study).glob("*/seed*/trees/*.json")):
        by_arm[file.parents[2].name] += map(branches_below_the_prompt, json.loads(file.read_text()))
    if not by_arm:
        sys.exit(f"{study} holds no study with logged trees.")
    for arm, counts in by_arm.items():
        branched = len(counts) - counts.count(0)
        total = sum(counts)
        print(f"{arm}: {branched} of {len(counts)} trees branch below the prompt, {total} times.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
