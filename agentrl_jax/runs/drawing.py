"""A recorded tree as text for a terminal, and as HTML for a notebook.

Both take a tree as a run records it in trees/STEP.json: its "question", "answers" and "nodes".
A node's "value" and "advantage" may be None, as they are before credit is given.
"""

import collections
import html
from collections.abc import Iterator, Mapping
from typing import Any

from agentrl_jax.runs.rewards import explain_reward

Node = Mapping[str, Any]

_PREVIEW_CHARACTERS = 70
_BLUE = "0,114,178"
_ORANGE = "213,94,0"
# Styles are inline, since notebook viewers may drop a <style>. Colours are translucent and text
# inherits its own, so that both suit any theme.
_TREE_STYLE = "font-size:13px;line-height:1.4;text-align:left"
_TEXT_STYLE = "font-family:monospace;font-size:12px;white-space:pre-wrap;overflow-wrap:anywhere"
_TURN_STYLE = "margin:4px 0;padding:3px 8px;border-radius:4px;border:1px solid rgba(128,128,128,.4)"
_CHILDREN_STYLE = "margin-left:8px;padding-left:12px;border-left:2px solid rgba(128,128,128,.4)"


def draw_tree(tree: Mapping[str, Any]) -> str:
    """One line per turn: its entropy H, its advantage A, what it sampled, and a leaf's reward."""
    children = _children_by_parent(tree)

    def lines_below(parent: Node, indent: str) -> Iterator[str]:
        siblings = children[parent["id"]]
        for node in siblings:
            if node is siblings[-1]:
                twig, trunk = "`- ", "   "
            else:
                twig, trunk = "|- ", "|  "
            yield indent + twig + _turn_line(node)
            yield from lines_below(node, indent + trunk)

    (root,) = children[None]
    title = printable(_title(tree)) or "(prompt)"
    return "\n".join([title, *lines_below(root, ""), *map(printable, _dropped(tree))])


def tree_html(tree: Mapping[str, Any]) -> str:
    """The tree as a fragment of HTML that needs no script, style sheet or other file.

    Turns are nested under their parents. Sampled text is shown, while the prompt and observations
    are folded. A turn is blue if its advantage is positive and orange if it is negative, the more
    so the nearer that is to the tree's largest.
    """
    children = _children_by_parent(tree)
    (root,) = children[None]
    advantages = [node["advantage"] or 0 for node in tree["nodes"] if node is not root]
    largest_advantage = max(map(abs, advantages), default=0)

    def turns_below(parent: Node, depth: int) -> str:
        turns = ""
        for node in children[parent["id"]]:
            turns += _turn_html(node, depth, largest_advantage)
            turns += turns_below(node, depth + 1)
        return _div(_CHILDREN_STYLE, turns) if turns else ""

    title = _div("font-weight:bold", html.escape(_title(tree)))
    prompt = "".join(_folded("prompt", part["text"]) for part in root["parts"])
    dropped = "".join(_div("font-size:11px", html.escape(line)) for line in _dropped(tree))
    content = title + prompt + turns_below(root, depth=1) + dropped
    # These classes keep MathJax from typesetting text between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{_TREE_STYLE}">{content}</div>'


def printable(text: str) -> str:
    """Control characters from a model must not reach a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _children_by_parent(tree: Mapping[str, Any]) -> dict[int | None, list[Node]]:
    children = collections.defaultdict(list)
    for node in tree["nodes"]:
        children[node["parent"]].append(node)
    return children


def _title(tree: Mapping[str, Any]) -> str:
    parts = []
    if tree["question"]:
        parts.append(tree["question"])
    if tree["answers"]:
        parts.append(f"(answer: {', '.join(tree['answers'])})")
    return "  ".join(parts)


def _dropped(tree: Mapping[str, Any]) -> list[str]:
    """A line for each error that cost the tree an episode."""
    counts = collections.Counter(tree.get("failures", ()))
    return [f"{count} episode(s) were dropped: {error}" for error, count in counts.items()]


def _turn_line(node: Node) -> str:
    line = f"H {node['entropy']:.2f}"
    if node["advantage"] is not None:
        line += f" A {node['advantage']:+.2f}"
    sampled = "".join(part["text"] for part in node["parts"] if part["sampled"])
    if node.get("role"):
        sampled = f"{node['role']}: {sampled}"
    line += f"  {printable(sampled)}"
    if node["reward"] is not None:
        line += f"  reward {node['reward']:g}"
    return line


def _turn_html(node: Node, depth: int, largest_advantage: float) -> str:
    content = _div("font-size:11px", " · ".join(_facts(node, depth)))
    for index, part in enumerate(node["parts"]):
        if part["sampled"]:
            content += _div(_TEXT_STYLE, html.escape(part["text"]))
        elif index == 0 and node["fresh"]:
            content += _folded("new context", part["text"])
        else:
            content += _folded("observation", part["text"])
    explanation = explain_reward(node)
    if explanation:
        content += _div("font-size:11px", html.escape(explanation))
    style = _TURN_STYLE
    if node["advantage"]:
        colour = _BLUE if node["advantage"] > 0 else _ORANGE
        opacity = 0.35 * abs(node["advantage"]) / largest_advantage
        style += f";background:rgba({colour},{opacity:.2f})"
    return _div(style, content)


def _facts(node: Node, depth: int) -> list[str]:
    """A turn's numbers, as HTML."""
    facts = [f"turn {depth}", f"entropy {node['entropy']:.2f}"]
    if node.get("role"):
        facts.insert(1, f"<b>{html.escape(node['role'])}</b>")
    if node["value"] is not None:
        facts.append(f"value {node['value']:.2f}")
    if node["advantage"] is not None:
        facts.append(f"advantage {node['advantage']:+.2f}")
    if node["turn_reward"]:
        facts.append(f"turn reward {node['turn_reward']:g}")
    if node.get("call_reward") is not None:
        facts.append(f"call reward {node['call_reward']:g}")
    if node["reward"] is not None:
        facts.append(f"<b>reward {node['reward']:g}</b>")
    if node["end"]:
        facts.append(html.escape(node["end"]))
    return facts


def _folded(label: str, text: str) -> str:
    preview = " ".join(text.split())
    if len(preview) > _PREVIEW_CHARACTERS:
        preview = preview[:_PREVIEW_CHARACTERS] + "…"
    summary = f'<summary style="cursor:pointer"><i>{label}</i>: {html.escape(preview)}</summary>'
    body = _div(_TEXT_STYLE, html.escape(text))
    return f'<details style="font-size:12px;opacity:.75">{summary}{body}</details>'


def _div(style: str, content: str) -> str:
    return f'<div style="{style}">{content}</div>'
