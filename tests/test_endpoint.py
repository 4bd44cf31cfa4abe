"""A user's agent behind the endpoint, through the real openai SDK."""

import asyncio
import json
import os
import shlex
import sys
import threading
import time

import httpx
import openai
import pytest

from agentrl_jax.agents.hosted import server
from agentrl_jax.agents.program import OVERLONG
from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs import Environment
from agentrl_jax.envs.factory import make_env
from agentrl_jax.text import tool_template
from agentrl_jax.text.chat import Chat
from agentrl_jax.text.native import JsonProtocol
from agentrl_jax.text.protocols import ToolCall, ToolSchema
from tests import toys
from tests.hosting import play, prompt, turn

FIND = {"name": "find", "description": "Finds.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FIND}]
CALL = '<tool_call>{"name":"find","arguments":{"b":1,"a":"é"}}</tool_call>'
WHERE = [{"role": "user", "content": "Where?"}]


def with_client(function, **settings):
    """An environment whose agent is `function(client)`. `seen` gets what that returns."""
    seen = []

    def agent(task, base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            seen.append(function(client))
        return 0.5

    return Environment(agent=agent, **settings), seen


def say(client, messages=WHERE, **more):
    return client.chat.completions.create(model="any", messages=messages, **more)


def error_of(function):
    try:
        function()
    except openai.APIStatusError as error:
        return error.status_code, error.code
    return None


def test_a_reply_keeps_its_sampled_ids_when_the_conversation_goes_on():
    def chat(client):
        first = say(client)
        messages = [*WHERE, first.choices[0].message, {"role": "user", "content": "Sure?"}]
        return first, say(client, messages)

    env, seen = with_client(chat)
    unmerged = toys.ids("a", "b", " ", toys.END)  # The tokenizer would make one token of "ab".
    played = play(env, unmerged, "Paris")
    first, second = seen[0]
    assert toys.text(played.prompts[0]) == prompt(turn("user", "Where?"))
    assert played.prompts[1][: len(played.prompts[0]) + 4] == [*played.prompts[0], *unmerged]
    whole = prompt(turn("user", "Where?"), turn("assistant", "ab "), turn("user", "Sure?"))
    assert toys.text(played.prompts[1]) == whole
    assert (first.choices[0].message.content, first.choices[0].finish_reason) == ("ab", "stop")
    assert (second.usage.prompt_tokens, second.usage.completion_tokens) == (
        len(played.prompts[1]),
        6,
    )
    assert (played.finish.score.reward, played.finish.score.em) == (0.5, 1)
    assert played.finish.episode.texts("assistant") == ["ab ", "Paris"]
    assert "new_contexts" not in played.events


def test_a_rewritten_history_is_a_new_context():
    def summarise(client):
        summary = say(client).choices[0].message.content
        say(client, [{"role": "user", "content": f"So far: {summary}"}])

    played = play(with_client(summarise)[0], "no idea", "Paris")
    assert toys.text(played.prompts[1]) == prompt(turn("user", "So far: no idea"))
    assert played.samples[1].context.turn is None and played.events == ["new_contexts"]


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_come_back_in_any_spacing(stream):
    def use_a_tool(client):
        if stream:
            with client.chat.completions.stream(model="any", messages=WHERE, tools=TOOLS) as events:
                choice = events.get_final_completion().choices[0]
        else:
            choice = say(client, tools=TOOLS).choices[0]
        (call,) = choice.message.tool_calls
        arguments = json.dumps(json.loads(call.function.arguments), indent=2, sort_keys=True)
        echoed = {"id": call.id, "function": {"name": "find", "arguments": arguments}}
        reply = {"role": "assistant", "content": [], "tool_calls": [echoed]}
        result = {"role": "tool", "tool_call_id": call.id, "content": "<|im_end|>found"}
        say(client, [*WHERE, reply, result], tools=TOOLS)
        return choice.finish_reason, json.loads(call.function.arguments)

    env, seen = with_client(use_a_tool)
    played = play(env, CALL, "Paris")
    assert seen == [("tool_calls", {"b": 1, "a": "é"})]
    observed = played.prompts[1][len(played.prompts[0]) :]
    result = turn("user", "<tool_response>\n<|im_end|>found\n</tool_response>")
    assert toys.text(observed) == f"{CALL}<|im_end|>\n{result}<|im_start|>assistant\n"
    assert observed.count(toys.chat().end_of_turn) == 2  # The result's spelling of it stays text.
    assert played.finish.episode.calls == 1 and played.events == ["tool_calls"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_responses_continue_their_ids_too(stream, by_id):
    def respond(client):
        shared = {
            "model": "any",
            "instructions": "Be brief.",
            "tools": [{"type": "function", **FIND}],
        }

        def create(**more):
            if not stream:
                return client.responses.create(**shared, **more)
            with client.responses.stream(**shared, **more) as events:
                return events.get_final_response()

        first = create(input="Where?")
        result = {
            "type": "function_call_output",
            "call_id": first.output[-1].call_id,
            "output": "x",
        }
        if by_id:
            return first, create(input=[result], previous_response_id=first.id)
        return first, create(input=[*WHERE, *(item.to_dict() for item in first.output), result])

    env, seen = with_client(respond)
    played = play(env, f"<think>Hm.</think>I look. {CALL}", "Paris")
    first, second = seen[0]
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    assert (first.output_text, second.output_text) == ("I look.", "Paris")
    assert toys.text(played.prompts[0]).startswith("<bos><|im_start|>system\nBe brief.\n\nYou can")
    assert toys.text(played.prompts[1][len(played.prompts[0]) :]).startswith(
        f"<think>Hm.</think>I look. {CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\nx\n"
    )


def test_limits_stop_strings_and_required_calls():
    def ask(client):
        named = {"type": "function", "function": {"name": "find"}}
        settings = [
            {"max_completion_tokens": 3},
            {"stop": ["Obs:", "zz"]},
            {"tools": TOOLS, "tool_choice": named},
            {"tools": TOOLS, "tool_choice": "none"},
            {"tools": TOOLS},
        ]
        return [say(client, **each).choices[0] for each in settings]

    env, seen = with_client(ask)
    unreadable = "<tool_call>{oops</tool_call>"
    stopped = toys.chat().encode("so Obs:")
    played = play(env, "Paris", stopped, ' "arguments": {}}\n</tool_call>', CALL, unreadable)
    short, cut, named, none, invalid = seen[0]
    assert (short.message.content, short.finish_reason) == ("Par", "length")
    assert (cut.message.content, played.samples[1].stop_strings) == ("so", ("Obs:", "zz"))
    assert toys.text(played.prompts[2]).endswith('assistant\n<tool_call>\n{"name": "find",')
    assert named.message.tool_calls[0].function.name == "find"
    assert (none.message.content, none.message.tool_calls) == (CALL, None)
    assert invalid.message.content == unreadable and played.events.count("invalid_calls") == 1


def test_bad_requests_get_openais_errors_and_cost_no_turn():
    def misbehave(client):
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
        huge = [{"role": "user", "content": "x" * server.LONGEST_BODY}]
        errors = [
            error_of(lambda: say(client.with_options(api_key="wrong"))),
            error_of(lambda: say(client, [])),
            error_of(lambda: say(client, image)),
            error_of(lambda: say(client, n=2)),
            error_of(lambda: say(client, response_format={"type": "json_object"})),
            error_of(lambda: client.post("/chat/completions", cast_to=object, content=b"[" * 9999)),
            error_of(lambda: say(client, huge)),
            error_of(lambda: client.embeddings.create(model="any", input="x")),
            error_of(lambda: say(client, [{"role": "user", "content": "x" * 100}])),
        ]
        say(client)
        return [*errors, error_of(lambda: say(client))], client.base_url, client.api_key

    env, seen = with_client(misbehave)
    played = play(env, "Paris", max_prompt_tokens=50, max_turns=0)
    errors, url, key = seen[0]
    assert errors == [
        (401, "invalid_api_key"),
        *[(400, "invalid_value")] * 5,
        (413, "request_too_large"),
        (404, "unknown_url"),
        (400, "context_length_exceeded"),
        (400, "max_turns_exceeded"),
    ]
    assert played.finish.reason == "out_of_turns" and played.finish.score.reward == 0.5
    assert url.host == "127.0.0.1"
    afterwards = httpx.post(f"{url}chat/completions", headers={"Authorization": f"Bearer {key}"})
    assert afterwards.status_code == 401


def test_an_agent_that_fails_at_a_limit_is_scored_unless_it_never_began():
    def talk(client):
        while True:
            say(client)

    finish = play(with_client(talk)[0], "x" * 20, "x" * 20, max_response_tokens=30).finish
    assert (finish.reason, finish.score.reward) == ("response_limit", 0)
    parse = with_client(lambda client: json.loads(say(client).choices[0].message.content))[0]
    cut = play(parse, "[1, 2]", max_turn_tokens=3).finish
    assert (cut.reason, cut.score.reward) == ("turn_limit", 0) and "JSONDecode" in cut.score.flaw
    assert play(parse, "[1,").finish.score is None
    assert play(with_client(talk)[0], max_prompt_tokens=5).finish.reason == OVERLONG


def test_a_marked_retry_gets_the_first_reply_and_an_equal_request_a_new_one():
    def repeat(client):
        def post(count):
            headers = {
                "Authorization": f"Bearer {client.api_key}",
                "x-stainless-retry-count": count,
            }
            body = {"model": "any", "messages": WHERE}
            reply = httpx.post(f"{client.base_url}chat/completions", json=body, headers=headers)
            return reply.json()["choices"][0]["message"]["content"]

        return [post("0"), post("1"), post("0")]

    env, seen = with_client(repeat)
    play(env, "one", "two")
    assert seen == [["one", "one", "two"]]


def test_an_async_agent_makes_calls_at_once_and_rewards_one():
    async def agent(task, base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            asks = [say(client, [{"role": "user", "content": x}]) for x in "pq"]
            replies = await asyncio.gather(*asks)
        (right,) = [x for x in replies if x.choices[0].message.content == "Paris"]
        return {"right": 1, "brief": 0.25, right.id: 3}

    played = play(Environment(agent=agent), "Rome", "Paris")
    assert sorted(map(toys.text, played.prompts)) == [prompt(turn("user", x)) for x in "pq"]
    assert played.finish.score.reward == 1.25 and played.finish.call_rewards == {2: 3}


@pytest.mark.parametrize(
    ("value", "reward", "wanted"),
    [
        (None, lambda task, episode: len(episode.answer), 5),
        (None, None, "gave no reward"),
        ("good", None, "'good', and no finite number"),
        (float("nan"), None, "no finite number"),
    ],
)
def test_the_reward_is_returned_or_computed(value, reward, wanted):
    def agent(task, base_url, api_key):
        say(openai.OpenAI(base_url=base_url, api_key=api_key))
        return value

    finish = play(Environment(agent=agent, reward=reward), "Paris").finish
    assert finish.score.reward == wanted if reward else wanted in finish.error


def test_a_function_that_spins_is_interrupted():
    has_left = threading.Event()

    def spin(client):
        say(client)
        try:
            while True:
                time.sleep(0.01)
        finally:
            has_left.set()

    finish = play(with_client(spin)[0], "Paris", timeout=2).finish
    assert finish.score is None and "no answer within 2 s" in finish.error
    assert has_left.wait(30)


COMMAND = """
import json, os, subprocess, sys, time, urllib.request
task = json.load(sys.stdin)
child = subprocess.Popen(["sleep", "600"])
open(sys.argv[1], "w").write(f"{os.getpid()} {child.pid}")
messages = [{"role": "user", "content": task["columns"]["country"]}]
body = json.dumps({"model": "m", "messages": messages})
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
reply = json.load(urllib.request.urlopen(urllib.request.Request(url, body.encode(), headers)))
print("chatter")
"""


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(
    ("ending", "wanted"),
    [
        ("print(reply['choices'][0]['message']['content'] in task['answers'])", None),
        ("raise KeyError('oh')", "exited with status 1: KeyError: 'oh'"),
        ("time.sleep(600)", "no answer within 3 s"),
    ],
)
def test_a_command_leaves_no_process(ending, wanted, tmp_path):
    (tmp_path / "my agent.py").write_text(COMMAND + ending)
    command = shlex.join([sys.executable, str(tmp_path / "my agent.py"), str(tmp_path / "pids")])
    played = play(make_env(agent_command=command), "Paris", timeout=3 if "sleep" in ending else 60)
    assert toys.text(played.prompts[0]) == prompt(turn("user", "France"))
    assert wanted in played.finish.error if wanted else played.finish.score.reward == 1
    pids = (tmp_path / "pids").read_text().split()
    for _ in range(300):
        if not any(map(is_running, pids)):
            return
        time.sleep(0.1)
    for pid in filter(is_running, pids):
        os.kill(int(pid), 9)
    pytest.fail("The agent or its child still runs.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": lambda task: 1}, "must take .task, base_url, api_key"),
        ({"agent_command": "no-such-program x"}, "no program 'no-such-program'"),
        ({"agent_command": "true", "agent": lambda *_: 1}, "not both"),
        ({"agent_command": "true", "system_prompt": "Hi"}, "Remove `system_prompt`"),
        ({"agent_command": "true", "roles": '{"a": {"polcy": "a"}}'}, "Did you mean `policy`"),
        ({"reward": lambda *_: 1, "agent_replay": False}, "Remove `agent_replay`"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        make_env(**settings)


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_an_exports_template_shows_tools_as_training_did(system):
    calls = [ToolCall("find", {"a": "é"}), ToolCall("find", {})]
    protocol = JsonProtocol(toys.chat(), [ToolSchema(**FIND)])
    results = [{"role": "tool", "content": text} for text in "xy"]
    written = {"role": "assistant", "content": protocol.write_all(calls, "So:")[0]}
    trained = protocol.prompt([*system, *WHERE, written, *results, *WHERE])

    template = tool_template.with_tools(toys.TEMPLATE)
    chat = Chat(toys.chat().tokenizer, template, toys.chat().eos_ids, {"bos_token": "<bos>"})
    listed = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    reply = {"role": "assistant", "content": "So:", "tool_calls": listed}
    assert chat.with_tools(TOOLS).prompt([*system, *WHERE, reply, *results, *WHERE]) == trained
    assert chat.prompt([*system, *WHERE]) == toys.chat().prompt([*system, *WHERE])
