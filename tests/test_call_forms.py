"""The forms of calls that are not Hermes's JSON."""

import pytest

from agentrl_jax.text.call_forms import GemmaCalls, ListedCalls, PythonCalls, XmlCalls
from agentrl_jax.text.protocols import ToolCall, ToolSchema

MAYBE_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}
TYPES = {"q": {"type": "string"}, "n": {"type": "integer"}, "note": MAYBE_TEXT}
FIND = ToolSchema("web-find", "Finds.", {"type": "object", "properties": TYPES})
FORMS = (XmlCalls, PythonCalls, GemmaCalls, ListedCalls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (
            XmlCalls,
            "<tool_call>\n<function=web-find>\n<parameter=n>\n3\n</parameter>\n"
            "<parameter=q>\n12\n</parameter>\n</function>\n</tool_call>",
        ),
        (PythonCalls, '<function_calls>web-find(n=3, q="12")</function_calls>'),
        (GemmaCalls, '<|tool_call>call:web-find{n:3,q:<|"|>12<|"|>}<tool_call|>'),
        (ListedCalls, '<|tool_call|>[{"name": "web-find", "arguments": {"n": 3, "q": "12"}}]'),
    ],
)
def test_a_call_by_hand(form, text):
    call = ToolCall("web-find", {"n": 3, "q": "12"})
    assert form([FIND]).write([call]) == text
    assert form([FIND]).split("So: " + text) == ("So: ", [call])
    assert text.startswith(form().opening("web-find")) and text.startswith(form().opening(None))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("q", ["", ' a "b", c:{d}\n  e(f)\n', "None", "</parameter> é\\"])
def test_what_is_written_is_read_back(form, q):
    nested = {"list": [1.5, "x", None], "map": {"a b": True, "c": {}}, "note": None, "flag": False}
    calls = [ToolCall("web-find", {"q": q, **nested}), ToolCall("web-find", {})]
    assert form([FIND]).split(form([FIND]).write(calls))[1] == calls


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (XmlCalls, '<tool_call>{"name": "web-find"}</tool_call>'),
        (XmlCalls, "<tool_call><function=web-find><parameter=q>x</function></tool_call>"),
        (PythonCalls, "<function_calls>find('x')</function_calls>"),
        (PythonCalls, "<function_calls>find(q=open('x').read())</function_calls>"),
        (PythonCalls, "<function_calls>find(q={1})</function_calls>"),
        (PythonCalls, "<function_calls></function_calls>"),
        (PythonCalls, "<function_calls>find(q=" + "[" * 5000),
        (GemmaCalls, "<|tool_call>call:find{q:x y}<tool_call|>"),
        (ListedCalls, "<|tool_call|>[]"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:50],
)
def test_a_broken_call_is_an_error_for_the_policy(form, text):
    (call,) = form([FIND]).split(text)[1]
    assert call.error
