"""`--env=search`: answering questions with a search tool, as in the AT²PO paper."""

import random
from collections.abc import Callable, Mapping

from agentrl_jax.data.documents import Document
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import ScriptedTurn, Tool, pure
from agentrl_jax.envs.reward import Score, normalize, score_response
from agentrl_jax.text.chat import Message
from agentrl_jax.text.protocols import ToolCall, ToolProtocol

_INSTRUCTION = (
    "Answer the question with the help of a search engine. Reason inside <think> and </think>. "
    "To search, write {call} and wait for the results; search as often as you need. End with one "
    "short answer in a box, like this: <think>That settles it.</think>"
    "<answer>\\boxed{{short answer}}</answer>"
)
_PASSAGE_CHARACTERS = 1000


class SearchEnv:
    """`retrieve(query, count)` finds the pages, and each search shows `results` of them."""

    def __init__(
        self, retrieve: Callable[[str, int], list[Document]], protocol: ToolProtocol, results: int
    ):
        self.protocol = protocol
        self._retrieve, self._results = retrieve, results

    def messages(self, task: Task) -> list[Message]:
        instruction = _INSTRUCTION.format(call=self.protocol.write(_call("your query")))
        return [
            {"role": "system", "content": instruction},
            {"role": "user", "content": task.question},
        ]

    def tools(self, task: Task) -> Mapping[str, Tool]:
        return {"search": self.search}

    @pure
    def search(self, query: str) -> str:
        pages = self._retrieve(str(query).replace('"', ""), self._results)
        texts = (f'"{page.title}"\n{page.text}' if page.title else page.text for page in pages)
        passages = dict.fromkeys(filter(None, map(str.strip, texts)))
        lines = [f"Page {i}: {text[:_PASSAGE_CHARACTERS]}" for i, text in enumerate(passages, 1)]
        return "\n".join(lines) or "No page matches the query."

    def score(self, task: Task, response: str, *, training: bool) -> Score:
        return score_response(response, task.answers, check_format=training)

    def script(self, task: Task, rng: random.Random) -> list[ScriptedTurn]:
        """Searches for each supporting page, then gives the first accepted answer."""
        question = normalize(task.question)
        # A page that the question names can be searched for at once. The others come to light.
        titles = sorted(
            task.supporting_titles,
            key=lambda title: normalize(title.partition(" (")[0]) not in question,
        )
        first, *later = titles or self._find_queries(task)
        return [
            ScriptedTurn("<think>I need to search.</think>", _call(first)),
            *(ScriptedTurn("<think>I need to know more.</think>", _call(query)) for query in later),
            ScriptedTurn(
                f"<think>That settles it.</think><answer>\\boxed{{{task.answers[0]}}}</answer>"
            ),
        ]

    def _find_queries(self, task: Task) -> list[str]:
        """The question and, if its results lack the answer, the title of a page that has it."""

        def has_answer(text: str) -> bool:
            return any(normalize(answer) in normalize(text) for answer in task.answers)

        if has_answer(self.search(task.question)):
            return [task.question]
        pages = self._retrieve(f"{task.question} {task.answers[0]}", self._results)
        return [task.question, *[p.title for p in pages if p.title and has_answer(p.text)][:1]]


def _call(query: str) -> ToolCall:
    return ToolCall("search", {"query": query})
