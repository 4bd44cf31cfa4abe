"""`--env=lookup`: a generated world of multi-hop questions that a tiny model can learn.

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

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.tasks import Task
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
_RANGES = {"max_hops": (1, 12), "name_tokens": (1, 4), "distractors": (0, 3), "dead_ends": (0, 1)}


@dataclasses.dataclass(frozen=True)
class Difficulty:
    """The settings of `lookup`, which it takes from `--env_args`."""

    max_hops: int = 3
    name_tokens: int = 1
    distractors: int = 2
    dead_ends: float = 0.0

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value, kinds = getattr(self, name), (int, float) if name == "dead_ends" else (int,)
            if type(value) not in kinds or not low <= value <= high:
                kind = "a number" if float in kinds else "a whole number"
                raise UsageError(f"--env_args: {name} must be {kind} from {low} to {high}.")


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
    difficulty = Difficulty(max_hops, name_tokens, distractors, dead_ends)

    def own(task: Task) -> Task:
        return task if task.columns else _typed(task.question, difficulty)

    @tool(cache=True)
    def search(task: Task, query: str) -> str:
        """Shows some facts about a name."""
        return page(own(task), query)

    return Environment(
        tools=[search],
        same_answer=None,
        system_prompt="",
        generate=functools.partial(lookup_task, difficulty=difficulty),
        demonstrate=demonstrate,
        annotate=lambda task, episode: annotate(own(task), episode),
        hint=lambda task: " ".join(task.columns["chain"]),
        feedback=lambda task, episode: f"not {episode.answer or ''} {task.question}",
    )


def lookup_task(world: str, difficulty: Difficulty = Difficulty()) -> Task:
    """The question of the world with this name. Different names give independent worlds."""
    rng, pools, most = random.Random(world), _names(difficulty.name_tokens), difficulty.max_hops
    hops = rng.choices(range(1, most + 1), [2, *[3] * (most - 1)])[0]
    relations = rng.sample(list(POOLS), min(hops, len(POOLS)))
    relations, values = [relations[i % len(POOLS)] for i in range(hops)], list[str]()

    def unused(names: list[str], used: list[str]) -> str:
        return rng.choice([name for name in names if name not in used])

    for relation in relations:
        values.append(unused(pools[relation], values))
    chain = [unused([name for pool in pools.values() for name in pool], values), *values]
    decoys = [
        unused(pools[relation], chain) if rng.random() < difficulty.dead_ends else None
        for relation in relations[:-1]
    ]
    columns = _columns(world, relations, chain, [*decoys, None], difficulty)
    return Task(f"{chain[0]} {' '.join(relations)}?", (chain[-1],), f"{hops}_hop", columns)


def facts(task: Task, name: str) -> list[tuple[str, str]]:
    """The relations and values that a search for `name` shows in the task's world."""
    columns, pools = task.columns, _names(task.columns["name_tokens"])
    if name in columns["decoys"] or not any(name in pool for pool in pools.values()):
        return []
    rng, chain, shown = random.Random(f"{columns['world']}/{name}"), columns["chain"], {}
    decoys = []
    if name in chain[:-1]:
        relation = columns["relations"][hop := chain.index(name)]
        shown[relation] = chain[hop + 1]
        decoys = [(relation, decoy)] if (decoy := columns["decoys"][hop]) else []
    others = [relation for relation in POOLS if relation not in shown]
    for relation in rng.sample(others, 1 + columns["distractors"] - len(shown)):
        shown[relation] = rng.choice(pools[relation])
    return rng.sample([*shown.items(), *decoys], len(shown) + len(decoys))


def page(task: Task, query: str) -> str:
    return " ".join(f"{relation} {value}" for relation, value in facts(task, query)) or "unknown"


def annotate(task: Task, episode: Episode) -> dict[str, Any]:
    """A turn scores 1 for the search that is due, or for the right answer once none is."""
    chain, turns = task.columns["chain"], episode.texts("assistant")
    queries = [text.partition("<search>")[2].partition("</search>")[0].strip() for text in turns]
    hops = 0
    for query in queries[:-1]:
        hops += hops < len(chain) - 1 and query == chain[hops]
    if hops == len(chain) - 1:
        return {"score": episode.answer == chain[-1], "state": (hops, queries[-1])}
    return {
        "score": queries[-1] == chain[hops],
        "state": (hops + (queries[-1] == chain[hops]), queries[-1]),
    }


def demonstrate(task: Task, rng: random.Random) -> Iterator[Move]:
    """Of two values it tries the first, and after a dead end the second."""
    habit = rng.choices(list(_HABITS), list(_HABITS.values()))[0]
    relations, names, read = task.columns["relations"], task.columns["chain"][:1], ""
    if habit == "stop_early":
        relations = relations[:-1] or relations
    for relation in relations:
        for name in names:
            # A thought repeats the fact just found, so that a tiny model does one thing per token.
            yield Move("search", {"query": name}, thought=f"{read} {name} {relation}".lstrip())
            if shown := facts(task, name):
                break
        else:
            break
        known = [own for own, _ in shown]
        read = rng.choice(known) if habit == "pick_any" or relation not in known else relation
        names = [value for own, value in shown if own == read]
    answer = names[0]
    if habit == "guess":
        answer = rng.choice(_names(task.columns["name_tokens"])[relations[-1]])
    yield Move(thought=f"{read} {names[0]}", answer=answer)


@functools.cache
def _names(tokens: int) -> dict[str, list[str]]:
    """Each relation's values. Each place in a name has its own share of the pool's words."""
    return {
        relation: [*map("".join, itertools.product(*(pool[i::tokens] for i in range(tokens))))]
        for relation, pool in POOLS.items()
    }


def _columns(
    world: str, relations: list[str], chain: list[str], decoys: list, difficulty: Difficulty
) -> dict[str, Any]:
    own = {"world": world, "relations": relations, "chain": chain, "decoys": decoys}
    return own | dataclasses.asdict(difficulty)


def _typed(question: str, difficulty: Difficulty) -> Task:
    """A world in which a question that a person typed has an answer."""
    rng, (start, *words) = random.Random(question), question.replace("?", " ").split() or [""]
    relations, pools = [word for word in words if word in POOLS], _names(difficulty.name_tokens)
    chain = [start, *(rng.choice(pools[relation]) for relation in relations)]
    columns = _columns(question, relations, chain, [None] * len(relations), difficulty)
    return Task(question, (), "typed", columns)
