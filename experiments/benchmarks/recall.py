"""The share of each question's supporting pages that one search for the question finds.

python experiments/benchmarks/recall.py INDEX QUESTIONS
"""

import json
import statistics
import sys

from retrieval import serving

from agentrl_jax.data.tasks import read_tasks, supporting_titles


def recall(task, hits):
    found = {hit["document"]["contents"].partition("\n")[0][1:-1] for hit in hits}
    return statistics.fmean(title in found for title in supporting_titles(task))


if __name__ == "__main__":
    tasks = read_tasks(sys.argv[2])
    with serving(f"--index={sys.argv[1]}") as (_, search):
        results = list(zip(tasks, search([task.question for task in tasks], 10), strict=True))
    means = {k: statistics.fmean(recall(task, hits[:k]) for task, hits in results) for k in (3, 10)}
    print(json.dumps({f"recall@{k}": round(mean, 3) for k, mean in means.items()}))
