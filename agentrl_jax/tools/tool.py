"""From a typed Python function with a docstring to a tool."""

import copy
import dataclasses
import functools
import inspect
import json
import pickle
import re
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, NotRequired, TypeVar

from agentrl_jax.base.copies import detached
from agentrl_jax.base.errors import Halt, ToolError, UsageError
from agentrl_jax.data.tasks import Task
from agentrl_jax.text.protocols import ToolSchema
from agentrl_jax.tools.isolation import Isolated
from agentrl_jax.tools.waiting import is_late, resolve

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = Mapping[str, Any]
_ATTEMPTS = 4  # Of a tool that raises, all within one deadline.


class EpisodeState(dict):
    """What the tools of one episode remember. It is a dictionary, and starts empty.

    A tool gets it through a parameter of this type, which the policy does not see. Each branch has
    its own copy, so the values must be fit for `copy.deepcopy` and `pickle`. A call that raises
    changes nothing. A reward finds the last state in `episode.state`.
    """

    def __init__(self, values: Mapping[str, Any] | None = None):
        super().__init__(values or {})


class Kept(NamedTuple):
    """The result of a tool with state, and the state after it."""

    result: str | ToolError
    state: Mapping[str, Any]


def tool(
    function: Any = None,
    /,
    *,
    side_effects: bool = False,
    cache: bool = False,
    isolated: bool = False,
) -> Any:
    """Says how a tool may be run. A function needs this only if it sets one of these.

    In a `World` without a `step`, it marks the methods that are actions.

    Args:
      side_effects: a call changes something. It is then never retried, cached or replayed, calls in
        one turn run in order, and methods that branch refuse the tool.
      cache: equal arguments give equal results within a task, so each tree runs them once.
      isolated: it runs in other processes, which are killed if a call is late. Use it if a call may
        compute without end or crash the interpreter. It shares no variables with the run.
    """
    if side_effects and cache:
        raise UsageError("A tool with side effects cannot be cached.")

    options = {"side_effects": side_effects, "cache": cache, "isolated": isolated}

    def declare(function: Function) -> Function:
        function.tool_options = options  # type: ignore[attr-defined]
        return function

    return declare(function) if function else declare


@dataclasses.dataclass(frozen=True)
class Tool:
    """`check` returns the arguments for `function(task, arguments)`, or raises a `ValueError`."""

    schema: ToolSchema
    function: Callable[[Task, Arguments], Any]
    check: Callable[[Arguments], Arguments] = dict
    side_effects: bool = False
    cache: bool = False
    state_parameter: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]+", self.schema.name, re.ASCII):
            raise UsageError(f"A tool cannot be called {self.schema.name!r}: use a-z, 0-9 and _.")

    def run(self, task: Task, arguments: Arguments) -> str | ToolError:
        """The text of the result, or the error with which the tool rejects the call."""
        try:
            return self._result(task, arguments)
        except ToolError as rejection:
            return rejection

    def run_on(self, state: Mapping[str, Any], task: Task, arguments: Arguments) -> Kept:
        """As `run`, for a tool that takes the episode's state. It does not change `state`."""
        assert self.state_parameter
        own = EpisodeState(copy.deepcopy(state))
        try:
            text = self._call(task, {**arguments, self.state_parameter: own})
        except ToolError as rejection:
            return Kept(rejection, state)
        return Kept(text or "Done.", own)

    def _result(self, task: Task, arguments: Arguments) -> str:
        if self.side_effects:
            return self._call(task, arguments) or "Done."
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._call(task, arguments) or "No result."
            except Exception as error:
                if is_late() or isinstance(error, Halt | ToolError):
                    raise
        return self._call(task, arguments) or "No result."

    def _call(self, task: Task, arguments: Arguments) -> str:
        return _as_text(resolve(self.function(task, arguments)))


def as_tool(function: Callable[..., Any] | Tool) -> Tool:
    """A parameter called `task` receives the `Task`. The policy fills in the others."""
    import docstring_parser

    if isinstance(function, Tool):
        return function
    if not inspect.isroutine(function):
        raise UsageError(f"A tool must be a function or a method, not {function!r:.80}.")
    name = function.__name__
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    if not docstring.description:
        raise UsageError(f"The tool {name} needs a docstring, which tells the model what it does.")
    notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
    parameters, check = _parameters(function, notes)
    takes_task = "task" in inspect.signature(function).parameters
    options = dict(getattr(function, "tool_options", {}))
    hints = typing.get_type_hints(function)
    state_parameter = next((key for key, hint in hints.items() if hint is EpisodeState), None)
    if state_parameter and (options.get("cache") or options.get("isolated")):
        raise UsageError(f"The tool {name} takes an EpisodeState, so it is not cached or isolated.")
    run: Callable[[Arguments], str] = functools.partial(_text_of, function)
    if options.pop("isolated", False):
        try:
            run = Isolated(run, function.__module__)
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(
                f"The tool {name} cannot be sent to another process: {error}. "
                "Define it at the top level of a file, or make that object inside it."
            ) from error

    def call(task: Task, arguments: Arguments) -> str:
        return run({**arguments, "task": detached(task)} if takes_task else arguments)

    schema = ToolSchema(name, " ".join(docstring.description.split()), parameters)
    return Tool(
        schema=schema, function=call, check=check, state_parameter=state_parameter, **options
    )


def _text_of(function: Callable[..., Any], arguments: Arguments) -> str:
    return _as_text(resolve(function(**arguments)))


def _parameters(
    function: Callable[..., Any], notes: Mapping[str, str | None]
) -> tuple[dict[str, Any], Callable[[Arguments], Arguments]]:
    """The JSON Schema of the function's parameters, and a check that converts to their types."""
    import pydantic.json_schema
    from typing_extensions import TypedDict  # Pydantic needs this one before Python 3.12.

    class Untitled(pydantic.json_schema.GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    try:
        config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        arguments = TypedDict("Arguments", _fields(function, notes))  # type: ignore[misc]
        adapter = pydantic.TypeAdapter(pydantic.with_config(config)(arguments))
        schema = adapter.json_schema(schema_generator=Untitled)
    except (NameError, TypeError, pydantic.PydanticUserError) as error:
        reason = str(error).partition(". ")[0].partition("\n")[0]
        raise UsageError(f"The tool {function.__name__}: {reason}.") from error

    def check(given: Arguments) -> Arguments:
        try:
            return adapter.validate_python(given)
        except pydantic.ValidationError as error:
            faults = [_fault(detail) for detail in error.errors()]
            raise ValueError("; ".join(faults)) from None

    schema.pop("title", None)
    schema.pop("additionalProperties", None)
    return schema, check


def _fields(function: Callable[..., Any], notes: Mapping[str, str | None]) -> dict[str, Any]:
    """The type of each parameter that the policy fills in, with its note."""
    import pydantic

    hints = typing.get_type_hints(function, include_extras=True)
    fields = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "task":
            if hints.get(name, Task) is not Task:
                raise TypeError("`task` is reserved for the Task; rename it")
            continue
        if hints.get(name) is EpisodeState:
            continue
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if name not in hints or not is_named:
            raise TypeError(f"{str(parameter)!r} must be a named parameter with a type")
        field: Any = hints[name]
        if notes.get(name):
            field = Annotated[field, pydantic.Field(description=notes[name])]
        if parameter.default is not parameter.empty:
            field = NotRequired[field]
        fields[name] = field
    return fields


def _fault(detail: Mapping[str, Any]) -> str:
    place = ".".join(str(part) for part in detail["loc"])
    return f"{place}: {detail['msg']}"


def _as_text(result: Any) -> str:
    if isinstance(result, dict | list | tuple):
        return json.dumps(result, ensure_ascii=False, default=_spelt)
    text = "" if result is None else _spelt(result)
    return text if text.strip() else ""


def _spelt(value: Any) -> str:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode(errors="replace")
    return str(value)
