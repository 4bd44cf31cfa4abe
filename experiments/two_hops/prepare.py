"""Picks the questions of 2WikiMultihopQA that two searches of a small corpus can answer.

    python experiments/two_hops/prepare.py QUESTIONS CORPUS OUTPUT

Each page is cut to its first words, which keeps a search result short enough for a CPU. A question
is kept if it names a page without the answer, and that page names a second one with it. This
compares strings, so the pair may differ from the benchmark's own supporting pages.
"""

import collections
import random
import sys

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.documents import read_documents
from agentrl_jax.data.tasks import ColumnOptions, read_tasks
from agentrl_jax.envs.matching import normalize
from agentrl_jax.runs.folder import write_lines
from agentrl_jax.runs.storage import locate

PAGE_WORDS = 60
SHORTEST_NAME, LONGEST_NAME = 6, 12  # In characters, and in words.
TEST_QUESTIONS = 80


class Pages:
    def __init__(self, documents):
        self.texts = {title: " ".join(text.split()[:PAGE_WORDS]) for title, text in documents}
        self._titles = {normalize(title.partition(" (")[0]): title for title in self.texts}
        self._titles |= {normalize(title): title for title in self.texts}

    def named_in(self, text):
        """Titles, the longest name first."""
        words = normalize(text).split()
        spans = [(i, i + size) for size in range(LONGEST_NAME, 0, -1) for i in range(len(words))]
        names = [" ".join(words[start:end]) for start, end in spans if end <= len(words)]
        return [self._titles[x] for x in names if len(x) >= SHORTEST_NAME and x in self._titles]

    def hops(self, task):
        """The titles of the two pages, or None."""

        def has_answer(text):
            return f" {normalize(task.answers[0])} " in f" {normalize(text)} "

        named = self.named_in(task.question)
        if not named or has_answer(task.question) or has_answer(self.texts[named[0]]):
            return None
        for second in self.named_in(self.texts[named[0]]):
            if second not in named and has_answer(self.texts[second]):
                return named[0], second
        return None


def prepare(questions, corpus, output):
    pages = Pages(read_documents(corpus))
    by_answering_page = collections.defaultdict(list)
    for task in read_tasks(questions, ColumnOptions()):
        if hops := pages.hops(task):
            row = {"question": task.question, "answers": task.answers}
            by_answering_page[hops[1]].append(row | {"supporting_facts": [[x, 0] for x in hops]})

    # No page answers questions on both sides.
    splits = {"test": [], "train": []}
    for rows in random.Random(0).sample(list(by_answering_page.values()), len(by_answering_page)):
        splits["test" if len(splits["test"]) < TEST_QUESTIONS else "train"].extend(rows)
    if not splits["train"]:
        raise UsageError(f"{corpus} answers only {len(splits['test'])} questions in two hops.")
    for name, rows in splits.items():
        write_lines(output / f"{name}.jsonl", rows)
        print(f"{name}: {len(rows)} questions", file=sys.stderr)
    write_lines(output / "corpus.jsonl", ({"title": x, "text": y} for x, y in pages.texts.items()))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        prepare(sys.argv[1], sys.argv[2], locate(sys.argv[3]))
    except UsageError as error:
        sys.exit(str(error))
