"""Chat messages and tools' schemas, from the forms that data sets give them to one form."""

import json
import re
from collections.abc import Mapping
from typing import Any

from agentrl_jax.base.errors import UsageError

Message = dict[str, Any]
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",  # Its text is the call, in JSON.
    "developer": "system",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
    "observation": "tool",
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_RESULTS = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)
_BETWEEN_RESULTS = re.compile(r"</tool_response>\s*<tool_response>")
_DEEPEST = 50  # Levels of nesting in a schema or in a call's arguments.


def parse_messages(value: Any, place: str) -> tuple[Message, ...]:
    """Messages as transformers takes them, from a list in OpenAI's or ShareGPT's form.

    Each has a "role" and a text as its "content". A reply may also have "reasoning_content",
    "tool_calls" whose arguments are objects, and a "weight" of 0 if it is not to be trained on.
    Results follow their calls, in the same order.

    Args:
      value: the list, or its JSON.
      place: where it is from, for errors.
    """
    try:
        messages: list[Message] = []
        for item in _as_list(value, "the messages"):
            may_be_result = bool(messages) and messages[-1]["role"] in ("assistant", "tool")
            for message in _messages_of(item, may_be_result):
                _append(messages, message)
        return tuple(_with_ordered_results(messages))
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def parse_tools(value: Any, place: str) -> tuple[dict[str, Any], ...]:
    """The "name", "description" and "parameters" of each tool in a list, or in its JSON."""
    try:
        return tuple(map(_tool, _as_list(value or [], "the tools")))
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def role_of(item: Any) -> str | None:
    """A message's role under our name for it. None, if it is no message."""
    role = _first(item, "role", "from") if isinstance(item, Mapping) else None
    return _ROLES.get(role.lower(), role.lower()) if isinstance(role, str) else None


def as_messages(value: Any, role: str) -> list[Any]:
    """A list of messages, its JSON, or one message. Any other value is the text of `role`."""
    if isinstance(value, list):
        return value
    items = [value] if isinstance(value, Mapping) else decoded(value)
    roles = set(map(role_of, items)) if isinstance(items, list) else set()
    are_messages = bool(roles) and roles <= {"system", "user", "assistant", "tool"}
    return items if are_messages else [{"role": role, "content": value}]


def decoded(value: Any) -> Any:
    """What a text holds in JSON, as a table's cell must. Anything else stays as it is."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str | bytes) else value
    except (ValueError, RecursionError):
        return value


def _as_list(value: Any, what: str) -> list[Any]:
    items = decoded(value)
    if not isinstance(items, list | tuple):
        raise UsageError(f"{what} must be a list, not {value!r:.60}.")
    return list(items)


def _first(item: Mapping[str, Any], *keys: str) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)


def _messages_of(item: Any, may_be_result: bool) -> list[Message]:
    """One message, or several if its text holds several results.

    Some files give results to the user, in `<tool_response>` tags. Unless the message
    `may_be_result`, by its place after a reply, those tags are the user's text.
    """
    role = role_of(item)
    if not role:
        raise UsageError(f'each message needs a "role" and a "content", unlike {item!r:.60}.')
    content = _first(item, "content", "value")
    if role == "assistant":
        return [_reply(item, content)]
    if _first(item, "tool_calls", "function_call"):
        raise UsageError(f"only the assistant can call tools, and not {role!r}.")
    if content is None and role != "tool":
        raise UsageError(f'a message of the role {role!r} has no "content".')
    if role == "tool" and not isinstance(content, str | bytes | None) and not _are_parts(content):
        content = json.dumps(_checked_json(content), ensure_ascii=False)
    text = _text(content)
    holds_results = role == "tool" or (role == "user" and may_be_result)
    framed = _RESULTS.fullmatch(text) if holds_results else None
    if framed:
        results = _BETWEEN_RESULTS.split(framed[1])
        if len(results) > 1:
            return [{"role": "tool", "content": result.strip("\n")} for result in results]
        role, text = "tool", framed[1].strip("\n")
    return [{"role": role, "content": text, "id": item.get("tool_call_id")}]


def _reply(item: Mapping[str, Any], content: Any) -> Message:
    calls = _first(item, "tool_calls", "function_call") or []
    if _first(item, "role", "from").lower() == "function_call":
        calls, content = content, ""
    calls = decoded(calls)
    calls = [calls] if isinstance(calls, Mapping) else _as_list(calls, "the tool calls")
    reasoning = _text(_first(item, *_REASONING_KEYS))
    if content is None:
        content = item.get("refusal")
    if content is None and not calls and not reasoning:
        raise UsageError('an assistant\'s message has no "content".')
    if item.get("weight") not in (None, 0, 1):
        raise UsageError(f'a "weight" must be 0 or 1, not {item["weight"]!r:.60}.')
    reply: Message = {"role": "assistant", "content": _text(content)}
    if reasoning:
        reply["reasoning_content"] = reasoning
    if calls:
        reply["tool_calls"] = [_call(call) for call in calls]
    if item.get("weight") == 0:
        reply["weight"] = 0
    return reply


def _are_parts(content: Any) -> bool:
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS for part in content)


def _text(content: Any) -> str:
    if content is None or content == []:
        return ""
    if isinstance(content, bytes):
        return content.decode(errors="replace")
    if isinstance(content, str | int | float):
        return str(content)
    if _are_parts(content) and all(isinstance(part.get("text"), str) for part in content):
        return "\n".join(part["text"] for part in content)
    raise UsageError(f"a message can hold only text, and not {content!r:.80}.")


def _function(entry: Any, what: str) -> Mapping[str, Any]:
    """A call or a tool, without the wrapper that OpenAI's form has."""
    entry = decoded(entry)
    function = (entry.get("function") or entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UsageError(f'each {what} needs a "name", unlike {entry!r:.80}.')
    return function


def _call(entry: Any) -> dict[str, Any]:
    function = _function(entry, "tool call")
    name = function["name"]
    arguments = decoded(_first(function, "arguments", "parameters", "args") or {})
    if not isinstance(arguments, Mapping):
        raise UsageError(f"the arguments of {name!r} are no JSON object: {arguments!r:.60}.")
    call = {"name": name, "arguments": _checked_json(arguments)}
    return {"type": "function", "function": call, "id": decoded(entry).get("id")}


def _tool(entry: Any) -> dict[str, Any]:
    function = _function(entry, "tool")
    schema = _checked_json(decoded(_first(function, "parameters", "input_schema") or {}))
    if isinstance(schema, dict) and schema and all(isinstance(x, dict) for x in schema.values()):
        schema = {"type": "object", **schema} if "properties" in schema else _object_of(schema)
    schema = _without_gaps(schema)
    if not _is_schema(schema):
        raise UsageError(f'the "parameters" of {function["name"]!r} are no JSON Schema.')
    description = _text(function.get("description"))
    return {"name": function["name"], "description": description, "parameters": schema}


def _object_of(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


def _without_gaps(schema: Any) -> Any:
    """Parquet gives each object the keys of all others in its column, with null values."""
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key == "default"}
    return {key: _without_gaps(value) for key, value in kept.items()}


def _is_schema(schema: Any) -> bool:
    """As far as the protocols read it."""
    if not isinstance(schema, dict):
        return False
    properties = schema.get("properties", {})
    if not isinstance(properties, dict) or not _is_list_of(str, schema.get("required", [])):
        return False
    return all(
        isinstance(parameter, dict)
        and isinstance(parameter.get("description", ""), str)
        and _is_list_of(dict, parameter.get("anyOf", []))
        for parameter in properties.values()
    )


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _checked_json(value: Any, depth: int = 0) -> Any:
    """The value in JSON's types. A date in a Parquet file becomes text."""
    if depth > _DEEPEST:
        raise UsageError(f"a value is nested more than {_DEEPEST} levels deep.")
    if isinstance(value, Mapping):
        return {str(key): _checked_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_checked_json(item, depth + 1) for item in value]
    if isinstance(value, bytes):
        return _text(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _append(messages: list[Message], message: Message) -> None:
    """Some logs give each call a message of its own. Those join the reply before them."""
    follows_reply = bool(messages) and messages[-1]["role"] == "assistant"
    is_only_calls = message.keys() == {"role", "content", "tool_calls"} and not message["content"]
    if follows_reply and is_only_calls:
        messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
    else:
        messages.append(message)


def _with_ordered_results(messages: list[Message]) -> list[Message]:
    """Puts results in the order of their calls, if ids say which is which, and drops the ids."""
    ids = [message.pop("id", None) for message in messages]
    for index, message in enumerate(messages):
        call_ids = [call.pop("id") for call in message.get("tool_calls", ())]
        first = end = index + 1
        if not call_ids or first == len(messages):
            continue
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        if end - first != len(call_ids):
            raise UsageError(
                f"a reply makes {len(call_ids)} tool calls, but {end - first} results follow it."
            )
        by_id = dict(zip(map(str, ids[first:end]), messages[first:end], strict=True))
        if len(by_id) == len(call_ids) and by_id.keys() == set(map(str, call_ids)):
            messages[first:end] = [by_id[str(call_id)] for call_id in call_ids]
    return messages
