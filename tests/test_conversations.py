"""Conversations: their layouts and their tokens."""

import copy
import json
import random

import pytest

from agentrl_jax.agents.conversations import Transcriber
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import defaults_of
from agentrl_jax.data.conversations import is_conversation, parse_conversation
from agentrl_jax.data.records import as_record, read_records
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment
from agentrl_jax.training.conversations import show_conversation
from agentrl_jax.training.policy import Policy
from agentrl_jax.training.setup import GROUPS
from tests import toys
from tests.commands import agentrl
from tests.templates import END, FAULTS, chat, play, rules, tide

TASK = Task("When is high tide in Orvik?", ("At 06:40.",))
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Orvik"}}\n</tool_call>'
BARE_CALL = '{"name": "tide", "parameters": {"port": "Orvik"}}'
BOXED = "\\boxed{At 06:40.}"
TIDE = json.loads((FAULTS / "tool_calls.jsonl").read_text())


def record(source):
    if isinstance(source, str):
        return next(read_records(str(FAULTS / source)))
    return as_record(source, "chats", "chats.jsonl, line 1")


def shown(source, template="qwen", **settings):
    model = Policy(toys.CONFIG, chat(template), None, None, None, None)
    return show_conversation(defaults_of(*GROUPS) | settings, model, [record(source)]).text


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*ports):
    calls = [{"id": x, "function": {"name": "tide", "arguments": {"port": x}}} for x in ports]
    return said("assistant", None, tool_calls=calls)


ASKED, REPLY = said("user", "Name a port."), said("assistant", "Orvik.")


@pytest.mark.parametrize(
    "source",
    [
        "sharegpt.json",
        "alpaca.json",
        {"messages": [ASKED, REPLY]},
        {"messages": json.dumps([ASKED, REPLY])},
        {"conversation": [said("user", [{"type": "text", "text": "Name a port."}]), REPLY]},
        {"prompt": "Name a port.", "completion": "Orvik."},
        {"prompt": [ASKED], "completion": [REPLY]},
    ],
)
def test_each_layout_is_a_conversation(source):
    assert is_conversation(record(source))
    assert shown(source) == f"user: Name a port.{END}assistant: ⟦Orvik.{END}⟧"


@pytest.mark.parametrize("file", ["sharegpt.json", "alpaca.json"])
def test_inspect_marks_the_trained_tokens(file, toy_folder):
    plain = agentrl("inspect", str(FAULTS / file))
    assert plain == {"kind": "conversations", "n": 1, "first": [[ASKED, REPLY]]}
    result = agentrl("inspect", str(FAULTS / file), model=toy_folder, max_response_tokens=6)
    assert result["conversation"] == (
        "<bos><|im_start|>user\nName a port.<|im_end|>\n<|im_start|>assistant\n⟦Orvik.<|im_end|>⟧"
    )
    assert (result["trained_tokens"], result["overlong_examples"]) == (7, 1)


@pytest.mark.parametrize(
    ("more", "flags", "key"),
    [
        ({"answer": "Orvik"}, {}, "conversation"),
        ({}, {"env": "qa"}, "conversation"),
        ({"answer": "Orvik"}, {"env": "qa"}, "prompt"),
    ],
)
def test_inspect_takes_a_conversation_for_a_task_if_it_can_be_scored(
    more, flags, key, toy_folder, tmp_path
):
    file = tmp_path / "both.jsonl"
    file.write_text(json.dumps({"prompt": "Name a port.", "completion": "Orvik."} | more))
    assert "Name a port." in agentrl("inspect", str(file), model=toy_folder, **flags)[key]


@pytest.mark.parametrize("prompt", ["instruction", "system_prompt"])
def test_a_column_that_a_prompt_names_is_not_left_out(prompt, toy_folder):
    flags = {"model": toy_folder, "env": "qa", prompt: "Read: {Body}"}
    result = agentrl("inspect", str(FAULTS / "story.jsonl"), **flags)
    assert result["left_out"] == []
    assert "Read: A ferry has 12 cars, and 5 drive off." in result["prompt"]


def test_alpacas_other_columns_and_a_weight_are_kept():
    alpaca = {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": 1}
    assert shown(alpaca) == (
        f"system: S{END}user: a{END}assistant: ⟦b{END}⟧user: c\n\nd{END}assistant: ⟦1{END}⟧"
    )
    untrained = f"user: Name a port.{END}assistant: Orvik.{END}user"
    assert shown({"messages": [ASKED, REPLY | {"weight": 0}, ASKED, REPLY]}).startswith(untrained)
    assert shown({"prompt": [ASKED, REPLY, ASKED], "completion": [REPLY]}).startswith(untrained)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen", f"⟦<think>\nSix sevens make 42.\n</think>\n\n42{END}⟧"),
        ("open_think", f"<think>\n⟦Six sevens make 42.\n</think>\n\n42{END}⟧"),
        ("no_think", f"<think>\n\n</think>\n\n⟦42{END}⟧"),
    ],
)
def test_reasoning_is_trained_on_and_opened_once(template, expected, caplog):
    assert shown("reasoning.jsonl", template).partition("assistant: ")[2] == expected
    assert ("reasoning is left out" in caplog.text) == (template == "no_think")


SHAREGPT_TIDE = {
    "tools": json.dumps([TIDE["tools"][0]["function"]]),
    "conversations": [
        {"from": "human", "value": TASK.question},
        {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Orvik"}}'},
        {"from": "observation", "value": "<tool_response>\n06:40\n</tool_response>"},
        {"from": "gpt", "value": "At 06:40."},
    ],
}


@pytest.mark.parametrize("source", ["tool_calls.jsonl", "tools_column.jsonl", SHAREGPT_TIDE])
@pytest.mark.parametrize(
    ("template", "protocol", "segments"),
    [
        ("qwen", "json", [CALL + END, BOXED + END]),
        ("gemma", "json", [CALL + END, BOXED + END]),
        ("llama", "json", [BARE_CALL + END, BOXED + END]),
        ("qwq", "json", [f"</think>{CALL}{END}", f"</think>{BOXED}{END}"]),
        ("r1", "json", [f"</think>{CALL}{END}", f"</think>{BOXED}{END}"]),
        ("gemma", "search_r1", ["<tide>Orvik</tide>", f"<answer>At 06:40.</answer>{END}"]),
        (
            "no_think",
            "tags",
            ["<tide>Orvik</tide>", f"<think></think><answer>{BOXED}</answer>{END}"],
        ),
        (
            "gemma",
            "tags",
            ["<think></think><tide>Orvik</tide>", f"<think></think><answer>{BOXED}</answer>{END}"],
        ),
    ],
)
def test_a_conversation_has_the_tokens_of_an_episode_that_earns_the_reward(
    source, template, protocol, segments
):
    env = Environment(tools=[tide], protocol=protocol, instruction="Q: {question}")
    played = rules(env, chat(template))
    step, expected = play(played, TASK, *segments)
    spans = Transcriber(env, chat(template)).spans(parse_conversation(record(source)))
    assert [(span.tokens, span.trained) for span in spans] == expected
    assert toys.score(played, step).reward == 1


@pytest.mark.parametrize(
    ("protocol", "segments"),
    [
        ("search_r1", ["<tide>Orvik</tide>", "<tide>Sund</tide>", "Orvik." + END]),
        ("json", [f"{CALL}\n{CALL.replace('Orvik', 'Sund')}{END}", "Orvik." + END]),
    ],
)
def test_several_calls_meet_their_own_results(protocol, segments):
    results = [said("tool", tide(port), tool_call_id=port) for port in ("Sund", "Orvik")]
    messages = [said("user", TASK.question), calling("Orvik", "Sund"), *results, REPLY]
    env = Environment(tools=[tide], protocol=protocol, answer_format="plain")
    spans = Transcriber(env, chat("gemma")).spans(
        parse_conversation(record({"messages": messages}))
    )
    _, expected = play(rules(env, chat("gemma")), TASK, *segments)
    assert [(span.tokens, span.trained) for span in spans] == expected


def test_a_long_result_is_cut_as_in_a_rollout(caplog):
    port, env = "x" * 200, Environment(tools=[tide], protocol="search_r1", answer_format="plain")
    messages = [said("user", TASK.question), calling(port), said("tool", port), REPLY]
    spans = Transcriber(env, chat("qwen"), 64).spans(
        parse_conversation(record({"messages": messages}))
    )
    _, played = play(
        rules(env, chat("qwen"), max_observation_tokens=64), TASK, f"<tide>{port}</tide>"
    )
    assert spans[2].tokens == played[2][0] and len(spans[2].tokens) == 64
    assert "is cut to `max_observation_tokens`" in caplog.text


@pytest.mark.parametrize("source", ["tool_calls.jsonl", "tools_column.jsonl"])
def test_without_an_environment_the_files_tools_are_offered(source, caplog):
    assert shown(source) == (
        f"tools: {json.dumps(TIDE['tools'])}{END}user: {TASK.question}{END}assistant: ⟦{CALL}{END}⟧"
        f"user: <tool_response>06:40</tool_response>{END}assistant: ⟦At 06:40.{END}⟧"
    )
    assert not caplog.text
    in_tags = shown(source, protocol="tags")
    assert "<tide>port</tide> The time of high tide." in in_tags
    assert "<tide>Orvik</tide>⟧ <result>\n06:40\n</result>⟦" in in_tags


def test_a_users_message_is_a_result_only_after_a_reply():
    framed = said("user", "<tool_response>06:40</tool_response>")
    messages = [framed, calling("Orvik"), framed, REPLY]
    first, _, result, _ = parse_conversation(record({"messages": messages})).messages
    assert (first, result) == (framed, said("tool", "06:40"))


def test_the_nulls_that_parquet_adds_are_no_parameters_or_arguments():
    padded = copy.deepcopy(TIDE)
    padded["tools"][0]["function"]["parameters"]["properties"]["day"] = None
    padded["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"port": "Orvik", "day": None}
    padded["messages"][0] |= {"tool_calls": None, "tool_call_id": None}
    assert shown(padded) == shown(TIDE)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("So \\boxed{7}.", "So <answer>7</answer>."),
        ("<think>Hm.</think>\n7", "<think>Hm.</think>\n<answer>7</answer>"),
        ("So <answer>7</answer>", "So <answer>7</answer>"),
    ],
)
def test_the_last_reply_answers_in_the_format_that_is_asked_for(reply, expected):
    source = {"messages": [ASKED, REPLY, ASKED, said("assistant", reply)], "sea": "North"}
    rendered = shown(source, answer_format="answer_tag", system_prompt="", instruction="{sea}:")
    assert rendered == (
        f"user: Name a port.{END}assistant: ⟦Orvik.{END}⟧"
        f"user: North:\n\nName a port.{END}assistant: ⟦{expected}{END}⟧"
    )


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([ASKED, calling("a", "b"), said("tool", "x"), REPLY], "2 tool calls, but 1 results"),
        ([said("user", [{"type": "image_url"}]), REPLY], "can hold only text"),
        ([ASKED, REPLY, REPLY], "two assistant messages in a row"),
        ([ASKED, said("narrator", "x"), REPLY], "does not show this 'narrator' message"),
        ([ASKED, REPLY, said("system", "x"), ASKED, REPLY], "does not show this 'system' message"),
        (
            [ASKED, calling("a"), said("tool", "x"), REPLY],
            "'tide', and the tools offered are: none",
        ),
    ],
)
def test_what_cannot_be_shown_is_refused_with_its_place(messages, message):
    with pytest.raises(UsageError, match=f"chats.jsonl, line 1: .*{message}"):
        shown({"messages": messages}, "r1", protocol="tags")


JUNK = [None, "", "x", "{", "[]", 0, 1.5, True, b"\xff", [], {}, [None], [[]], {"name": "x"}]
JUNK += ["assistant", "tool", "system", "function_call", CALL, "<think>", "\ud800", "[" * 5000]


def damaged(value, rng):
    """A copy in which some parts are left out, repeated or replaced."""
    if rng.random() < 0.02:
        return rng.choice(JUNK)
    if isinstance(value, dict):
        return {key: damaged(item, rng) for key, item in value.items() if rng.random() > 0.02}
    if isinstance(value, list):
        counts = rng.choices([0, 1, 2], [1, 20, 1], k=len(value))
        return [damaged(item, rng) for item, n in zip(value, counts, strict=True) for _ in range(n)]
    return value


def test_a_damaged_record_is_rendered_or_refused_with_its_place():
    rng = random.Random(0)
    alpaca = {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": 1}
    sources = [TIDE, TIDE, SHAREGPT_TIDE, alpaca, {"prompt": [ASKED], "completion": [REPLY]}]
    envs = [Environment(), Environment(protocol="json"), Environment(tools=[tide])]
    transcribers = [Transcriber(env, chat(name)) for env in envs for name in ("qwq", "gemma")]
    errors, rendered = [], 0
    for _ in range(1500):
        fields = {key: damaged(value, rng) for key, value in rng.choice(sources).items()}
        is_conversation(record(fields))
        try:
            spans = rng.choice(transcribers).spans(parse_conversation(record(fields)))
        except UsageError as error:
            errors.append(str(error))
        else:
            rendered += any(span.trained for span in spans)
    assert all(error.startswith("chats.jsonl, line 1: ") for error in errors)
    assert rendered + len(errors) == 1500 and min(rendered, len(errors)) > 200
