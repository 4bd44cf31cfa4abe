"""`--env=search`: answering questions with a search tool, as in the AT²PO paper."""

import dataclasses
import random
from collections.abc import Callable, Iterator

from agentrl_jax.data.documents import Document
from agentrl_jax.data.tasks import Task, supporting_titles
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.envs.reward import normalize
from agentrl_jax.tools.tool import tool

Retrieve = Callable[[str, int], list[Document]]
_PASSAGE_CHARACTERS = 1000


def search(retrieve: Retrieve, results: int, protocol: str = "tags") -> Environment:
    """`retrieve(query, count)` finds the pages, and each search shows `results` of them."""
    engine = _Search(retrieve, results, protocol)
    return Environment(
        tools=[engine.search], same_answer=None, protocol=protocol, demonstrate=engine.demonstrate
    )


@dataclasses.dataclass(frozen=True)
class _Search:
    retrieve: Retrieve
    results: int
    protocol: str

    @tool(cache=True)
    def search(self, query: str) -> str:
        """Finds pages. Search as often as you need."""
        pages = self.retrieve(query.replace('"', ""), self.results)
        if self.protocol == "search_r1":
            lines = [
                f'Doc {i}(Title: "{p.title}") {p.text}'.strip() for i, p in enumerate(pages, 1)
            ]
        else:
            texts = (f'"{p.title}"\n{p.text}' if p.title else p.text for p in pages)
            passages = enumerate(dict.fromkeys(filter(None, map(str.strip, texts))), 1)
            lines = [f"Page {i}: {text[:_PASSAGE_CHARACTERS]}" for i, text in passages]
        return "\n".join(lines) or "No page matches the query."

    def demonstrate(self, task: Task, rng: random.Random) -> Iterator[Move]:
        """Searches for each supporting page, then gives the first accepted answer."""
        question = normalize(task.question)
        # A page that the question names can be searched for at once. The others come to light.
        titles = sorted(
            supporting_titles(task),
            key=lambda title: normalize(title.partition(" (")[0]) not in question,
        )
        for i, query in enumerate(titles or self._find_queries(task)):
            thought = "I need to know more." if i else "I need to search."
            yield Move("search", {"query": query}, thought=thought)
        yield Move(thought="That settles it.", answer=task.answers[0])

    def _find_queries(self, task: Task) -> list[str]:
        """The question and, if its results lack the answer, the title of a page that has it."""

        def has_answer(text: str) -> bool:
            return any(normalize(answer) in normalize(text) for answer in task.answers)

        if has_answer(self.search(task.question)):
            return [task.question]
        pages = self.retrieve(f"{task.question} {task.answers[0]}", self.results)
        return [task.question, *[p.title for p in pages if p.title and has_answer(p.text)][:1]]
