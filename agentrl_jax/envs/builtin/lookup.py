"""`--env=lookup`: a generated world of one- to three-hop questions that a tiny model can learn.

Every question has its own facts, so nothing can be memorised. Searching a name shows three of its
four relations. Each relation has its own pool of sixteen names: with one shared pool, tiny models
learn to copy some value but not the right one.

    question  Bado boss town?
    meaning   the town of the boss of Bado
"""

import random
from collections.abc import Iterator
from typing import Any

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.envs.episode import Episode
from agentrl_jax.envs.tools import tool

POOLS = {
    relation: [consonant + vowel + ending for consonant in "BKMT" for vowel in "aeio"]
    for relation, ending in {"boss": "do", "town": "via", "pet": "x", "club": "lum"}.items()
}
NAMES = [name for pool in POOLS.values() for name in pool]
_HOPS, _HOP_SHARES = (1, 2, 3), (2, 3, 3)
_FACTS_SHOWN = 3
# The demonstrations are flawed on purpose, to leave reinforcement learning something to do.
_HABITS = {"stop_early": 0.6, "guess": 0.1, "pick_any": 0.1, "solve": 0.2}


def lookup_task(world: str) -> Task:
    """The question of the world with this name. Different names give independent worlds."""
    rng = random.Random(world)
    relations = rng.sample(list(POOLS), rng.choices(_HOPS, _HOP_SHARES)[0])
    values = [rng.choice(POOLS[relation]) for relation in relations]
    start = rng.choice([name for name in NAMES if name not in values])
    columns = {"world": world, "relations": relations, "chain": [start, *values]}
    question = f"{start} {' '.join(relations)}?"
    return Task(question, (values[-1],), f"{len(relations)}_hop", columns)


def facts(task: Task, name: str) -> dict[str, str]:
    """What a search for `name` shows in the task's world."""
    columns = task.columns or _typed(task.question)
    rng, chain, shown = random.Random(f"{columns['world']}/{name}"), columns["chain"], {}
    if name in chain[:-1]:
        hop = chain.index(name)
        shown[columns["relations"][hop]] = chain[hop + 1]
    for relation in rng.sample([r for r in POOLS if r not in shown], _FACTS_SHOWN - len(shown)):
        shown[relation] = rng.choice(POOLS[relation])
    return dict(rng.sample(list(shown.items()), _FACTS_SHOWN))


def _typed(question: str) -> dict[str, Any]:
    """A world in which a question that a person typed has an answer."""
    rng, (start, *words) = random.Random(question), question.replace("?", " ").split() or [""]
    relations = [word for word in words if word in POOLS]
    chain = [start, *(rng.choice(POOLS[relation]) for relation in relations)]
    return {"world": question, "relations": relations, "chain": chain}


def lookup() -> Environment:
    """The prompt is the bare question: a model learns the protocol from the demonstrations."""
    return Environment(
        tools=[search],
        same_answer=None,
        system_prompt="",
        generate=lookup_task,
        demonstrate=demonstrate,
        annotate=annotate,
        hint=lambda task: " ".join(task.columns["chain"]),
        feedback=lambda task, episode: f"not {episode.answer or ''} {task.question}",
    )


@tool(cache=True)
def search(task: Task, query: str) -> str:
    """Shows three facts about a name."""
    if query not in NAMES:
        return "unknown"
    return " ".join(f"{relation} {value}" for relation, value in facts(task, query).items())


def annotate(task: Task, episode: Episode) -> dict[str, Any]:
    """A turn scores 1 for the search that is due, or for the right answer once none is."""
    chain, turns = (task.columns or _typed(task.question))["chain"], episode.texts("assistant")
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
    habit = rng.choices(list(_HABITS), list(_HABITS.values()))[0]
    relations, name = task.columns["relations"], task.columns["chain"][0]
    if habit == "stop_early":
        relations = relations[:-1] or relations
    # Each thought repeats the fact just found, so that a tiny model does one thing per token.
    thought = name
    for relation in relations:
        yield Move("search", {"query": name}, thought=f"{thought} {relation}")
        shown = facts(task, name)
        read = rng.choice(list(shown)) if habit == "pick_any" else relation
        name = shown[read]
        thought = f"{read} {name}"
    if habit == "guess":
        name = rng.choice(POOLS[relations[-1]])
    yield Move(thought=thought, answer=name)
