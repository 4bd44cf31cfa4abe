"""Most experiments are too slow for CI. This notices when the package moves from under one."""

import ast
import pkgutil
from pathlib import Path

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


def names_from_the_package(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("agentrl_jax")
        for alias in node.names
    }
    members = [
        f"{imported[node.value.id]}.{node.attr}"
        for node in nodes
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported
    ]
    return [*imported.values(), *members]


def test_every_name_that_a_script_takes_from_the_package_exists():
    names = [name for path in EXPERIMENTS.rglob("*.py") for name in names_from_the_package(path)]
    assert "agentrl_jax.cli.quickstart.WARM_START" in names
    for name in names:
        pkgutil.resolve_name(name)
