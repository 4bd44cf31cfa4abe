"""Splits questions that carry their paragraphs by article, and makes a corpus of the sentences.

    python experiments/smollm2_search/split.py xquad.en.json out/smollm2_search/data

Sentences keep a search result short enough for a CPU. The corpus covers all three splits.
"""

import collections
import random
import re
import sys

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.documents import own_paragraphs
from agentrl_jax.data.tasks import ColumnOptions, read_tasks
from agentrl_jax.runs.folder import write_lines
from agentrl_jax.runs.storage import locate

SHARES = {"test": 0.3, "validation": 0.1, "train": 1.0}  # Filled in turn, by whole articles.
SENTENCE_END = re.compile(r"(?<=[a-z0-9)\"]{2}[.!?])\s+(?=[A-Z])")


def split(files, output):
    articles, sentences = collections.defaultdict(list), {}
    for task in (tasks := read_tasks(files, ColumnOptions())):
        if not (pages := own_paragraphs(task.columns)):
            raise UsageError(f"{task.question!r} has no paragraphs. Make your own splits.")
        articles[pages[0].title or pages[0].text].append(task)
        for title, text in pages:
            # With several pages to a question, only its title says whom a sentence is about.
            own = title if len(pages) > 1 else ""
            sentences |= dict.fromkeys((own, x) for x in SENTENCE_END.split(text))
    remaining = random.Random(0).sample(list(articles.values()), len(articles))
    for name, share in SHARES.items():
        own = []
        while remaining and len(own) < share * len(tasks):
            own += remaining.pop()
        if not own:
            raise UsageError(f"{len(articles)} articles are too few: none is left for {name}.")
        rows = [{"question": t.question, "answers": t.answers, "source": t.source} for t in own]
        write_lines(output / f"{name}.jsonl", rows)
        print(f"{name}: {len(own)} questions", file=sys.stderr)
    write_lines(output / "corpus.jsonl", ({"title": title, "text": x} for title, x in sentences))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        split(sys.argv[1], locate(sys.argv[2]))
    except UsageError as error:
        sys.exit(str(error))
