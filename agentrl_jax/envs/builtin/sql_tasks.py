"""Small databases of two tables, and questions about them from templates."""

import random
from typing import NamedTuple

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin.synthesis import Candidate


class Theme(NamedTuple):
    """The words of a schema. Each item belongs to an owner, and each owner is in a city."""

    items: str
    owners: str
    owner: str
    numbers: tuple[str, str]
    kind: str
    kinds: tuple[str, ...]


THEMES = (
    Theme("teas", "shops", "shop", ("price", "stock"), "colour", ("green", "black", "white")),
    Theme("ships", "ports", "port", ("speed", "crew"), "cargo", ("grain", "timber", "salt")),
    Theme("books", "shelves", "shelf", ("pages", "copies"), "genre", ("crime", "poetry", "law")),
    Theme("lamps", "rooms", "room", ("watts", "hours"), "style", ("floor", "desk", "wall")),
    Theme("horses", "farms", "farm", ("height", "weight"), "coat", ("bay", "grey", "roan")),
    Theme("songs", "bands", "band", ("length", "plays"), "mood", ("calm", "sad", "wild")),
)
CITIES = ("Oslo", "Lima", "Pune")
_NAMES = [first + second for first in ("Al", "Bo", "Ci", "Du") for second in ("ra", "ne", "to")]
_BOUNDS = range(20, 90, 10)
_FILLINGS = 2  # The tool sees the first, and the reward all.


class Clause(NamedTuple):
    """A part of a question and of its query. `shape` names it without a theme's words."""

    shape: str
    words: str
    sql: str


def draw(rng: random.Random, themes: int, rows: int) -> Candidate:
    """Every output is as likely with every filter."""
    theme = rng.choice(THEMES[:themes])
    output, condition = rng.choice(_outputs(theme, rng)), rng.choice(_filters(theme, rng))
    sql = output.sql.format(rows=f"{theme.items}{condition.sql}")
    question = output.words.format(rows=f"{theme.items}{condition.words}")
    fillings = [_filling(theme, rng, rows) for _ in range(_FILLINGS)]
    columns = {"schema": schema_of(theme), "sql": sql, "fillings": fillings}
    task = Task(question, source=output.shape.split()[0], columns=columns)
    return Candidate(task, f"{output.shape}, {condition.shape}", identity=f"{sql} {fillings}")


def schema_of(theme: Theme) -> str:
    first, second = theme.numbers
    return (
        f"CREATE TABLE {theme.owners} (id INT, city TEXT);\n"
        f"CREATE TABLE {theme.items} (name TEXT, {theme.kind} TEXT, {first} INT, {second} INT, "
        f"{theme.owner} INT REFERENCES {theme.owners});"
    )


def _outputs(theme: Theme, rng: random.Random) -> list[Clause]:
    place = rng.randrange(len(theme.numbers))
    number, kind = theme.numbers[place], theme.kind
    aggregates = {"MAX": "highest", "MIN": "lowest", "SUM": "total"}
    return [
        Clause("list", "List the name of the {rows}.", "SELECT name FROM {rows}"),
        Clause("count", "Count the {rows}.", "SELECT COUNT(*) FROM {rows}"),
        *(
            Clause(
                f"{function.lower()} {place}",
                f"Give the {word} {number} of the {{rows}}.",
                f"SELECT {function}({number}) FROM {{rows}}",
            )
            for function, word in aggregates.items()
        ),
        Clause(
            "group",
            f"For each {kind}, give it and the count of the {{rows}}.",
            f"SELECT {kind}, COUNT(*) FROM {{rows}} GROUP BY {kind}",
        ),
        Clause(
            f"top {place}",
            f"Name the one with the highest {number} of the {{rows}}.",
            f"SELECT name FROM {{rows}} ORDER BY {number} DESC LIMIT 1",
        ),
    ]


def _filters(theme: Theme, rng: random.Random) -> list[Clause]:
    place = rng.randrange(len(theme.numbers))
    number, bound = theme.numbers[place], rng.choice(_BOUNDS)
    kind, city = rng.choice(theme.kinds), rng.choice(CITIES)
    joined = f" JOIN {theme.owners} ON {theme.owner} = id WHERE city = '{city}'"
    return [
        Clause("all", "", ""),
        Clause("kind", f" with {theme.kind} {kind}", f" WHERE {theme.kind} = '{kind}'"),
        Clause(f"over {place}", f" with {number} over {bound}", f" WHERE {number} > {bound}"),
        Clause(f"under {place}", f" with {number} under {bound}", f" WHERE {number} < {bound}"),
        Clause("join", f" whose {theme.owner} is in {city}", joined),
    ]


def _filling(theme: Theme, rng: random.Random, rows: int) -> str:
    """The statements that fill both tables. No two items share a name or a number."""
    owners = [(number, rng.choice(CITIES)) for number in range(1, rows + 1)]
    pool = [f"{name}{copy or ''}" for copy in range(rows // len(_NAMES) + 1) for name in _NAMES]
    items = zip(
        rng.sample(pool, rows),
        rng.choices(theme.kinds, k=rows),
        rng.sample(range(10, 100), rows),
        rng.sample(range(10, 100), rows),
        rng.choices(range(1, rows + 1), k=rows),
        strict=True,
    )
    return (
        f"INSERT INTO {theme.owners} VALUES {', '.join(map(str, owners))};\n"
        f"INSERT INTO {theme.items} VALUES {', '.join(map(str, items))};"
    )
