"""A recorded tree as text."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any


def draw_tree(tree: Mapping[str, Any]) -> str:
    """One line per turn: its entropy H, its advantage A, what it sampled, and a leaf's reward."""
    children = collections.defaultdict(list)
    for node in tree["nodes"]:
        children[node["parent"]].append(node)

    def lines(parent: int, indent: str) -> Iterator[str]:
        for node in children[parent]:
            last = node is children[parent][-1]
            text = printable("".join(part["text"] for part in node["parts"] if part["sampled"]))
            reward = "" if node["reward"] is None else f"  reward {node['reward']:g}"
            numbers = f"H {node['entropy']:.2f} A {node['advantage']:+.2f}"
            yield f"{indent}{'`-' if last else '|-'} {numbers}  {text}{reward}"
            yield from lines(node["id"], indent + ("   " if last else "|  "))

    title = printable(f"{tree['question']}  (answer: {', '.join(tree['answers'])})")
    return "\n".join([title, *lines(children[None][0]["id"], "")])


def printable(text: str) -> str:
    """Control characters from a model must not reach a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
