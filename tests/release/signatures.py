"""Describes the public names as JSON, and finds the changes that would break a caller."""

import dataclasses
import importlib
import inspect

MODULES = ("envs", "estimators", "testing", "client")
_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def describe_module(name):
    """The parameters of each public function, class and method. A plain attribute has None."""
    module = importlib.import_module(f"agentrl_jax.{name}")
    described = {}
    for public_name in module.__all__:
        value = getattr(module, public_name)
        described[public_name] = parameters(value)
        if inspect.isclass(value):
            for member in _members(value):
                attribute = getattr(value, member, None)
                is_method = inspect.isroutine(attribute) and callable(attribute)
                is_method = is_method and member not in _fields(value)
                described[f"{public_name}.{member}"] = parameters(attribute) if is_method else None
    return described


def parameters(function):
    described = []
    for parameter in inspect.signature(function).parameters.values():
        entry = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            entry["default"] = getattr(parameter.default, "__name__", repr(parameter.default))
        described.append(entry)
    return described


def breaking_changes(before, now):
    """Why a call that fitted the parameters `before` may fail, or mean something else, `now`."""
    problems = []
    by_name = {parameter["name"]: parameter for parameter in now}
    for position, old in enumerate(before):
        name = old["name"]
        new = by_name.pop(name, None)
        if new is None:
            problems.append(f"{name} is gone")
            continue
        if "default" in old and new.get("default") != old["default"]:
            problems.append(f"{name} no longer defaults to {old['default']}")
        if old["kind"] in _BY_POSITION and now.index(new) != position:
            problems.append(f"{name} has moved")
        if new["kind"] not in (old["kind"], "POSITIONAL_OR_KEYWORD"):
            problems.append(f"{name} is now {new['kind']}")
    for name, new in by_name.items():
        if "default" not in new and not new["kind"].startswith("VAR_"):
            problems.append(f"{name} is new and required")
    return problems


def _fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "_fields", ()))


def _members(cls):
    names = set(_fields(cls))
    for base in cls.__mro__:
        if base.__module__.startswith("agentrl_jax"):
            names.update(vars(base))
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")
