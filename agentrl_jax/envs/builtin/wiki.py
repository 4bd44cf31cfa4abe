"""A typed graph of fictional entities, with a page for each and a search over those."""

import functools
import itertools
import random
from typing import NamedTuple

from agentrl_jax.data.documents import Document
from agentrl_jax.tools.bm25 import Bm25

# By the type of an entity, its relations and the types that they lead to.
RELATIONS = {
    "person": {"employer": "company", "birthplace": "city", "school": "university"},
    "company": {"founder": "person", "seat": "city", "market": "country"},
    "city": {"mayor": "person", "nation": "country", "sponsor": "company"},
    "country": {"president": "person", "capital": "city", "academy": "university"},
    "university": {"rector": "person", "campus": "city", "donor": "company"},
}
_ENDINGS = {"person": "rin", "company": "tex", "city": "burg", "country": "land"}
_ENDINGS["university"] = "hall"
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_YEARS = range(1700, 2000)
_QUERIES = ("{name}", "{name} {relation}", "{relation} of {name}", "what is {name}'s {relation}")
_RANKS = 5


class Entity(NamedTuple):
    """`number` is that of its page, and `facts` has the name that each relation leads to."""

    name: str
    type: str
    number: int
    year: int
    facts: dict[str, str]

    @property
    def abstract(self) -> str:
        return f"[{self.number}] {self.name}, {self.type}"

    @property
    def page(self) -> str:
        facts = {**self.facts, "year": self.year}
        return f"{self.name}. " + " ".join(f"{relation} {x}." for relation, x in facts.items())


class Wiki:
    """Wikis of one size have the same names, and otherwise nothing in common.

    Attributes:
      entities: by the number of their page.
      named: the same by name.
    """

    def __init__(self, seed: str, size: int):
        rng = random.Random(seed)
        names = {kind: _names(kind, size // len(RELATIONS)) for kind in RELATIONS}
        typed = [(name, kind) for kind in RELATIONS for name in names[kind]]
        self.entities = []
        for number, (name, kind) in enumerate(rng.sample(typed, len(typed))):
            facts = {relation: rng.choice(names[to]) for relation, to in RELATIONS[kind].items()}
            self.entities.append(Entity(name, kind, number, rng.choice(_YEARS), facts))
        self.named = {entity.name: entity for entity in self.entities}
        self.is_recoverable = functools.cache(self._is_recoverable)

    def search(self, query: str, count: int) -> list[Entity]:
        return [self.named[page.title] for page in self._index.search(query, count)]

    @functools.cached_property
    def _index(self) -> Bm25:
        return Bm25([Document(title=x.name, text=x.page) for x in self.entities])

    def _is_recoverable(self, name: str, relation: str) -> bool:
        """Whether half of some usual queries for a fact find its page among the first five."""
        queries = [query.format(name=name, relation=relation) for query in _QUERIES]
        found = [query for query in queries if self.named[name] in self.search(query, _RANKS)]
        return 2 * len(found) >= len(queries)


def _names(kind: str, count: int) -> list[str]:
    stems = ("".join(x) for n in (1, 2, 3) for x in itertools.product(_SYLLABLES, repeat=n))
    return [(stem + _ENDINGS[kind]).capitalize() for stem in itertools.islice(stems, count)]
