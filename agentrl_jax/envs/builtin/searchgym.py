"""Questions about a generated wiki, after SearchGym (arXiv 2601.14615). The templates are ours.

    path         What is Barin's employer's seat?
    comparison   Which is older, Barin's employer or Doburg's sponsor?
    composition  Take the older of Barin's employer and Doburg's sponsor. What is its seat?

A hop is a page that must be read. Held-out questions are about other wikis than those for
training, and follow sequences of relations that no question for training has as a whole.
"""

import dataclasses
import functools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

from agentrl_jax.base.errors import ToolError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs import matching
from agentrl_jax.envs.builtin.bounds import check_range
from agentrl_jax.envs.builtin.synthesis import Candidate, Synthesis
from agentrl_jax.envs.builtin.wiki import Entity, Wiki
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.envs.episode import End, Episode
from agentrl_jax.tools.tool import tool

_LONGEST_PATH = 6
_SHORTEST_COMPARISON = 4
_TRIES = 50  # For one kind and length, so that the hard ones are not drawn less often.
_wiki = functools.lru_cache(maxsize=512)(Wiki)


def searchgym(
    entities: int = 3000, min_hops: int = 1, max_hops: int = 3, results: int = 5, wikis: int = 1
) -> Environment:
    """A hop takes two calls, so `max_turns` must be at least twice `max_hops`.

    Args:
      entities: in a wiki.
      min_hops, max_hops: of a question. From 4 on, half are comparisons. From 7 on, all are
        compositions.
      results: the abstracts that a search shows.
      wikis: how many there are for training, and how many more for evaluation.
    """
    check_range("entities", entities, low=30, high=100_000)
    check_range("max_hops", max_hops, low=1, high=12)
    check_range("min_hops", min_hops, low=1, high=max_hops)
    check_range("results", results, low=1, high=20)
    check_range("wikis", wikis, low=1, high=256)
    gym = _Gym(entities, range(min_hops, max_hops + 1), results, wikis)
    return Environment(
        tools=[gym.search, gym.open],
        reward=reward,
        same_answer=None,
        answer_format="answer_tag",
        generate=Synthesis(gym.draw, gym.verify),
        demonstrate=gym.solve,
    )


def reward(task: Task, episode: Episode) -> float:
    """The F1 of the answer, if the episode ends with one. Else 0."""
    if episode.answer is None or episode.end != End.FINISHED:
        return 0.0
    return matching.f1(matching.normalize(episode.answer), matching.normalize(task.answers[0]))


@dataclasses.dataclass(frozen=True)
class _Gym:
    """A task's `paths` are one or two lists of a name and relations. `then` follows the older."""

    entities: int
    hops: Sequence[int]
    results: int
    wikis: int

    @tool(cache=True)
    def search(self, task: Task, query: str) -> str:
        """Finds pages, and shows their numbers and abstracts."""
        found = self._wiki_of(task).search(query, self.results)
        return "\n".join(entity.abstract for entity in found) or "No page matches the query."

    @tool(cache=True)
    def open(self, task: Task, number: int) -> str:
        """Shows the page with this number."""
        entities = self._wiki_of(task).entities
        if not 0 <= number < len(entities):
            raise ToolError("there is no such page")
        return entities[number].page

    def draw(self, rng: random.Random, is_held_out: bool) -> Candidate | None:
        seed = f"{'eval' if is_held_out else 'train'}/{rng.randrange(self.wikis)}"
        wiki, hops = _wiki(seed, self.entities), rng.choice(self.hops)
        is_path = hops < _SHORTEST_COMPARISON or (hops <= _LONGEST_PATH and rng.random() < 0.5)
        kind = "path" if is_path else "comparison" if hops <= _LONGEST_PATH else "composition"
        tries = ((_path if is_path else _comparison)(wiki, rng, hops) for _ in range(_TRIES))
        drawn = next(filter(None, tries), None)
        if drawn is None:
            return None
        paths, then, answer = drawn
        question = _worded(paths, then)
        columns = {"wiki": seed, "paths": paths, "then": then, "hops": hops}
        task = Task(question, (answer,), source=f"{kind}_{hops}", columns=columns)
        structure = str([sorted(path[1:] for path in paths), then]) if hops > 1 else None
        return Candidate(task, structure, identity=f"{seed} {question}")

    def verify(self, task: Task) -> bool:
        *_, last = self.solve(task, random.Random())
        return last.answer == task.answers[0]

    def solve(self, task: Task, rng: random.Random) -> Iterator[Move]:
        """A scripted solver. It knows the question's form, and only what the tools show it."""
        moves: list[Move] = []
        thought = ""

        def read(name: str, relation: str) -> str:
            nonlocal thought
            moves.append(Move("search", {"query": name}, thought=thought))
            listed = re.search(rf"\[(\d+)\] {name},", self.search(task, name))
            if not listed:
                return "unknown"
            moves.append(Move("open", {"number": int(listed[1])}))
            page = self.open(task, int(listed[1]))
            value = page.partition(f" {relation} ")[2].partition(".")[0]
            thought = f"Its {relation} is {value}."
            return value

        ends = [functools.reduce(read, path) for path in task.columns["paths"]]
        if len(ends) > 1:
            years = [read(end, "year") for end in ends]
            ends = [ends[years.index(min(years))]]
        answer = functools.reduce(read, task.columns["then"], ends[0])
        yield from moves
        yield Move(thought=thought, answer=answer)

    def _wiki_of(self, task: Task) -> Wiki:
        if "wiki" not in task.columns:
            return _wiki("train/0", self.entities)  # For a question that a person has typed.
        return _wiki(task.columns["wiki"], self.entities)


def _walk(wiki: Wiki, rng: random.Random, seen: list[Entity], steps: int) -> list[str] | None:
    """Follows relations from the last of `seen` to new entities, which it appends."""
    relations = []
    for _ in range(steps):
        here = seen[-1]
        relation = rng.choice(list(here.facts))
        reached = wiki.named[here.facts[relation]]
        if reached in seen or not wiki.is_recoverable(here.name, relation):
            return None
        relations.append(relation)
        seen.append(reached)
    return relations


def _path(wiki: Wiki, rng: random.Random, hops: int) -> Any:
    """The task's `paths`, `then` and answer, or None."""
    seen = [rng.choice(wiki.entities)]
    relations = _walk(wiki, rng, seen, hops)
    return relations and ([[seen[0].name, *relations]], [], seen[-1].name)


def _comparison(wiki: Wiki, rng: random.Random, hops: int) -> Any:
    """As `_path`. The two ends are of one type, and their pages are hops too."""
    later = rng.randint(1, hops - _SHORTEST_COMPARISON) if hops > _LONGEST_PATH else 0
    first_steps = rng.randint(1, hops - later - 3)
    seen: list[Entity] = []
    paths, ends = [], []
    for steps in (first_steps, hops - later - 2 - first_steps):
        start = rng.choice(wiki.entities)
        if start in seen:
            return None
        seen.append(start)
        relations = _walk(wiki, rng, seen, steps)
        if relations is None:
            return None
        paths.append([start.name, *relations])
        ends.append(seen[-1])
    if ends[0].type != ends[1].type or ends[0].year == ends[1].year:
        return None
    seen.append(min(ends, key=lambda entity: entity.year))
    then = _walk(wiki, rng, seen, later)
    return None if then is None else (paths, then, seen[-1].name)


def _worded(paths: Sequence[Sequence[str]], then: Sequence[str]) -> str:
    first, *others = ["'s ".join(path) for path in paths]
    if not others:
        return f"What is {first}?"
    if not then:
        return f"Which is older, {first} or {others[0]}?"
    rest = "'s ".join(then)
    return f"Take the older of {first} and {others[0]}. What is its {rest}?"
