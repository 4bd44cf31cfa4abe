"""A generated world of multi-hop questions that a tiny model can learn.

Every question has its own facts, so nothing can be memorised. Searching a name shows some of its
four relations. Each relation has its own pool of sixteen words: with one shared pool, tiny models
learn to copy some value but not the right one.

    question  Bado boss town?
    meaning   the town of the boss of Bado
"""

import dataclasses
import functools
import itertools
import random
from collections.abc import Iterator
from typing import Any

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin.bounds import check_range
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.envs.episode import Episode
from agentrl_jax.tools.tool import tool

POOLS = {
    relation: [consonant + vowel + ending for consonant in "BKMT" for vowel in "aeio"]
    for relation, ending in {"boss": "do", "town": "via", "pet": "x", "club": "lum"}.items()
}
WORDS = [word for pool in POOLS.values() for word in pool]
# The demonstrations are flawed on purpose, to leave reinforcement learning something to do.
_HABITS = {"stop_early": 0.6, "guess": 0.1, "pick_any": 0.1, "solve": 0.2}


@dataclasses.dataclass(frozen=True)
class Difficulty:
    """The arguments of `lookup`."""

    max_hops: int = 3
    name_tokens: int = 1
    distractors: int = 2
    dead_ends: float = 0.0

    def __post_init__(self) -> None:
        check_range("max_hops", self.max_hops, low=1, high=12)
        check_range("name_tokens", self.name_tokens, low=1, high=4)
        check_range("distractors", self.distractors, low=0, high=3)
        check_range("dead_ends", self.dead_ends, low=0, high=1, whole=False)


def lookup(
    max_hops: int = Difficulty.max_hops,
    name_tokens: int = Difficulty.name_tokens,
    distractors: int = Difficulty.distractors,
    dead_ends: float = Difficulty.dead_ends,
) -> Environment:
    """The prompt is the bare question: a model learns the protocol from the demonstrations.

    Args:
      max_hops: questions have from one hop to this many.
      name_tokens: the words in a name, each of which is a token of the tiny model.
      distractors: the facts that a search shows beside the one that is needed.
      dead_ends: the chance that a hop before the last shows a second value, which leads nowhere.
    """
    difficulty = Difficulty(
        max_hops=max_hops, name_tokens=name_tokens, distractors=distractors, dead_ends=dead_ends
    )

    def with_world(task: Task) -> Task:
        return task if task.columns else _typed(task.question, difficulty)

    @tool(cache=True)
    def search(task: Task, query: str) -> str:
        """Shows some facts about a name."""
        return page(with_world(task), query)

    return Environment(
        tools=[search],
        same_answer=None,
        system_prompt="",
        generate=functools.partial(lookup_task, difficulty=difficulty),
        demonstrate=demonstrate,
        annotate=lambda task, episode: annotate(with_world(task), episode),
        hint=lambda task: " ".join(task.columns["chain"]),
        feedback=lambda task, episode: f"not {episode.answer or ''} {task.question}",
    )


def lookup_task(world: str, difficulty: Difficulty | None = None) -> Task:
    """The question of the world with this name. Different names give independent worlds."""
    difficulty = difficulty or Difficulty()
    rng = random.Random(world)
    pools = _names(difficulty.name_tokens)

    def unused(names: list[str], used: list[str]) -> str:
        return rng.choice([name for name in names if name not in used])

    hop_weights = [2] + [3] * (difficulty.max_hops - 1)
    (hops,) = rng.choices(range(1, difficulty.max_hops + 1), hop_weights)
    cycle = rng.sample(list(POOLS), min(hops, len(POOLS)))
    relations = [cycle[hop % len(POOLS)] for hop in range(hops)]

    values: list[str] = []
    for relation in relations:
        values.append(unused(pools[relation], values))
    start = unused([name for pool in pools.values() for name in pool], values)
    chain = [start, *values]

    decoys: list[str | None] = [None] * hops
    for hop, relation in enumerate(relations[:-1]):
        if rng.random() < difficulty.dead_ends:
            decoys[hop] = unused(pools[relation], chain)
    return Task(
        question=f"{start} {' '.join(relations)}?",
        answers=(chain[-1],),
        source=f"{hops}_hop",
        columns=_columns(world, relations, chain, decoys, difficulty),
    )


def facts(task: Task, name: str) -> list[tuple[str, str]]:
    """The relations and values that a search for `name` shows in the task's world."""
    columns = task.columns
    pools = _names(columns["name_tokens"])
    if name in columns["decoys"] or not any(name in pool for pool in pools.values()):
        return []
    rng = random.Random(f"{columns['world']}/{name}")
    chain = columns["chain"]
    shown = {}
    decoys = []
    if name in chain[:-1]:
        hop = chain.index(name)
        relation = columns["relations"][hop]
        shown[relation] = chain[hop + 1]
        if columns["decoys"][hop]:
            decoys.append((relation, columns["decoys"][hop]))
    others = [relation for relation in POOLS if relation not in shown]
    for relation in rng.sample(others, 1 + columns["distractors"] - len(shown)):
        shown[relation] = rng.choice(pools[relation])
    listed = [*shown.items(), *decoys]
    return rng.sample(listed, len(listed))


def page(task: Task, query: str) -> str:
    return " ".join(f"{relation} {value}" for relation, value in facts(task, query)) or "unknown"


def annotate(task: Task, episode: Episode) -> dict[str, Any]:
    """A turn scores 1 for the search that is due, or for the right answer once none is."""
    chain = task.columns["chain"]
    all_hops = len(chain) - 1
    *earlier_queries, query = [_query(turn) for turn in episode.texts("assistant")]
    hops = 0
    for earlier in earlier_queries:
        if hops < all_hops and earlier == chain[hops]:
            hops += 1
    if hops == all_hops:
        return {"score": episode.answer == chain[-1], "state": (hops, query)}
    is_due = query == chain[hops]
    if is_due:
        hops += 1
    return {"score": is_due, "state": (hops, query)}


def demonstrate(task: Task, rng: random.Random) -> Iterator[Move]:
    """Of two values it tries the first, and after a dead end the second."""
    (habit,) = rng.choices(list(_HABITS), list(_HABITS.values()))
    relations = task.columns["relations"]
    if habit == "stop_early" and len(relations) > 1:
        relations = relations[:-1]
    names = task.columns["chain"][:1]
    followed = ""  # The relation that led to `names`.
    for relation in relations:
        shown = []
        for name in names:
            # A thought repeats the fact just found, so that a tiny model does one thing per token.
            yield Move("search", {"query": name}, thought=f"{followed} {name} {relation}".lstrip())
            shown = facts(task, name)
            if shown:
                break
        if not shown:
            break
        offered = [shown_relation for shown_relation, _ in shown]
        strays = habit == "pick_any" or relation not in offered
        followed = rng.choice(offered) if strays else relation
        names = [value for shown_relation, value in shown if shown_relation == followed]
    answer = names[0]
    if habit == "guess":
        answer = rng.choice(_names(task.columns["name_tokens"])[relations[-1]])
    yield Move(thought=f"{followed} {names[0]}", answer=answer)


def _query(turn: str) -> str:
    return turn.partition("<search>")[2].partition("</search>")[0].strip()


@functools.cache
def _names(tokens: int) -> dict[str, list[str]]:
    """Each relation's values. Each place in a name has its own share of the pool's words."""
    names = {}
    for relation, pool in POOLS.items():
        shares = [pool[place::tokens] for place in range(tokens)]
        names[relation] = ["".join(words) for words in itertools.product(*shares)]
    return names


def _columns(
    world: str, relations: list[str], chain: list[str], decoys: list, difficulty: Difficulty
) -> dict[str, Any]:
    columns = {"world": world, "relations": relations, "chain": chain, "decoys": decoys}
    return columns | dataclasses.asdict(difficulty)


def _typed(question: str, difficulty: Difficulty) -> Task:
    """A world in which a question that a person typed has an answer."""
    rng = random.Random(question)
    pools = _names(difficulty.name_tokens)
    start, *words = question.replace("?", " ").split() or [""]
    relations = [word for word in words if word in POOLS]
    chain = [start] + [rng.choice(pools[relation]) for relation in relations]
    columns = _columns(question, relations, chain, [None] * len(relations), difficulty)
    return Task(question, source="typed", columns=columns)
