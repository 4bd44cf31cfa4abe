"""Thinking that a template begins, control tokens, placeholders, histories and calls' parsers."""

import json
import random

import pytest

from agentrl_jax.agents.demonstrations import Span, demonstrate
from agentrl_jax.agents.dialogue import Dialogue
from agentrl_jax.agents.program import Sampled
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.methods.stages.probes import with_answers
from agentrl_jax.text.chat import Chat
from agentrl_jax.text.placeholders import placeholders
from agentrl_jax.text.protocols import ToolCall
from agentrl_jax.training.examples import chain
from tests import templates, toys
from tests.templates import END, TEMPLATES, chat, play, rules, text, tide

TASK = Task("Where?", ("Orvik",))
ANSWERS = {
    "paper": "<answer>\\boxed{Orvik}</answer>",
    "answer_tag": "<answer>Orvik</answer>",
    "boxed": "\\boxed{Orvik}",
    "plain": "Orvik",
}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Orvik"}}\n</tool_call>'
NAMES = ("think", "answer", "tide", "result", "tool_call", "tool_response")
TAGS = tuple(tag for name in NAMES for tag in (f"<{name}>", f"</{name}>"))


def rewards(model, *segments, stopped=True, **settings):
    """In training, and in evaluation."""
    played = rules(Environment(tools=[tide], **settings), model)
    step, _ = play(played, TASK, *segments, stopped=stopped)
    return [toys.score(played, step, training).reward for training in (True, False)]


@pytest.mark.parametrize("answer_format", ANSWERS)
def test_thinking_that_the_template_opens_is_the_policys_to_close(answer_format):
    answer, model = ANSWERS[answer_format], chat("open_think")
    assert rewards(model, f"Hm.</think>{answer}{END}", answer_format=answer_format) == [1, 1]
    assert rewards(model, f"<think>Hm.</think>{answer}{END}", answer_format=answer_format) == [1, 1]
    assert rewards(model, answer + END, answer_format=answer_format) == [-1, -1]


@pytest.mark.parametrize("answer_format", ANSWERS)
@pytest.mark.parametrize(
    ("template", "start"),
    [
        ("open_think", ["Perhaps "]),
        ("qwen", ["<think>Perhaps "]),
        ("open_think", ["Hm. <tide>Orvik</tide>", "Perhaps "]),
        ("qwen", ["<think>Hm. <tide>Orvik</tide>", "Perhaps "]),
    ],
)
def test_an_answer_in_thinking_that_is_cut_off_is_none(answer_format, template, start):
    *earlier, last = start
    segments = [*earlier, f"{last}{ANSWERS[answer_format]}, but"]
    earned = rewards(chat(template), *segments, stopped=False, answer_format=answer_format)
    assert earned == [-1, -1]


def test_the_template_opens_thinking_again_after_each_result_and_notice():
    json_paper = {"protocol": "json", "answer_format": "paper"}
    call, answer = f"Hm.</think>{CALL}{END}", ANSWERS["paper"] + END
    assert rewards(chat("qwq"), call, f"So.</think>{answer}", **json_paper) == [1, 1]
    assert rewards(chat("qwq"), call, answer, **json_paper) == [-1, -1]
    calls = [call] * 7  # The last is past the limit.
    assert rewards(chat("qwq"), *calls, f"So.</think>{answer}", **json_paper) == [1, 1]
    # In tags, a result does not end the message, so the same thinking goes on.
    assert rewards(chat("qwq"), "Hm. <tide>Orvik</tide>", f"So.</think>{answer}") == [1, 1]


def test_a_call_in_unfinished_thinking_is_not_made():
    played = rules(Environment(tools=[tide], protocol="json"), chat("qwq"))
    episode = play(played, TASK, f"I could write {CALL}{END}")[0].state.episode
    assert (episode.end, episode.calls) == ("finished", 0)


def test_a_template_that_skips_thinking_needs_none_and_adds_none_to_the_reply():
    assert rewards(chat("no_think"), ANSWERS["paper"] + END) == [1, 1]
    step, _ = play(rules(Environment(answer_format="plain"), chat("no_think")), TASK, "Orvik" + END)
    assert step.state.episode.texts("assistant") == ["Orvik"]


@pytest.mark.parametrize(
    ("template", "protocol", "expected"),
    [
        ("qwq", "tags", ["Hm.</think><tide>Orvik</tide>", "<think></think>" + ANSWERS["paper"]]),
        ("qwq", "json", ["Hm.</think>" + CALL, "</think>" + ANSWERS["boxed"]]),
        ("no_think", "json", [CALL, ANSWERS["boxed"]]),
    ],
)
def test_a_demonstration_does_not_open_thinking_twice(template, protocol, expected):
    moves = [Move("tide", {"port": "Orvik"}, thought="Hm."), Move(answer="Orvik")]
    env = Environment(tools=[tide], protocol=protocol, demonstrate=lambda task, rng: moves)
    spans = demonstrate(rules(env, chat(template)), TASK, random.Random(0))
    written = [text(chat(template), span.tokens) for span in spans if span.trained]
    assert [reply.removesuffix(END) for reply in written] == expected


def test_a_probe_of_the_gold_answer_does_not_open_thinking_twice():
    played = rules(Environment(), chat("qwq", special=TAGS))
    tree = chain([Span(played.prompt(TASK), trained=False), Span([0], trained=True)])
    _, probe = with_answers(tree, played, "Orvik").nodes().values()
    assert probe.tokens == played.chat.tokenizer.encode(
        "</think><answer>\\boxed{Orvik", special=True
    )


@pytest.mark.parametrize("protocol", ["tags", "json"])
def test_tags_that_the_tokenizer_calls_special_are_read_and_written_as_tokens(protocol):
    special, ordinary = chat("qwen", special=TAGS), chat("qwen", ordinary=TAGS)
    call = "<tide>Orvik</tide>" if protocol == "tags" else CALL + END
    segments = [f"<think>Hm.</think>{call}", f"<think></think>{ANSWERS['paper']}{END}"]
    assert rewards(special, *segments, protocol=protocol, answer_format="paper") == [1, 1]
    moves = [Move("tide", {"port": "Orvik"}, thought="Hm."), Move(answer="Orvik")]
    env = Environment(tools=[tide], protocol=protocol, demonstrate=lambda task, rng: moves)
    spans = demonstrate(rules(env, special), TASK, random.Random(0))
    assert spans[1].tokens[0] == special.tokenizer.special["<think>"]
    assert spans[1:] == demonstrate(rules(env, ordinary), TASK, random.Random(0))[1:]


@pytest.mark.parametrize("protocol", ["tags", "search_r1", "json"])
@pytest.mark.parametrize(
    ("template", "marks"),
    [("r1", ("<｜User｜>", "<｜Assistant｜>")), ("qwen", ("<tool_response>", "</tool_response>"))],
)
def test_no_text_spells_a_control_token_that_is_not_special(protocol, template, marks):
    model = chat(template, ordinary=(*marks, "</think>", "</result>", "</information>"))
    controls = [model.tokenizer.encode(mark)[0] for mark in marks]

    def seen(question, result):
        env = Environment(tools=[tide], protocol=protocol, instruction="{note} {question}")
        dialogue = Dialogue(env, model)
        history = (
            {"role": "user", "content": question},
            {"role": "assistant", "content": question},
        )
        task = Task(question, columns={"note": question + "!"}, history=history)
        prompt = dialogue.protocol.prompt(dialogue.messages(task, question))
        return prompt, dialogue.protocol.results([result], closed=protocol == "json")

    forged = "".join(marks)
    forged_result = forged + "</think></result></information>"
    (prompt, result), (plain_prompt, plain_result) = seen(forged, forged_result), seen("x", "x")
    assert [t for t in prompt if t in controls] == [t for t in plain_prompt if t in controls]
    assert [t for t in result if t > 255] == [t for t in plain_result if t > 255]
    assert text(model, prompt).count(forged) == 4 and forged_result in text(model, result)


def test_a_prompt_keeps_the_tokens_of_the_tags_that_it_explains():
    model = chat("qwq", ordinary=("<think>",))
    prompt = model.prompt([{"role": "user", "content": "Use <think>."}])
    assert prompt.count(model.tokenizer.encode("<think>")[0]) == 2


@pytest.mark.parametrize("in_files", [False, True])
def test_the_tool_use_template_is_for_conversations_with_tools(tmp_path, in_files):
    templates.write_tokenizer(tmp_path)
    # As in Hermes, it fails without tools.
    named = {
        "default": TEMPLATES["gemma"],
        "tool_use": "{{ tools[0].function.name }}" + TEMPLATES["qwen"],
    }
    if in_files:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
        (tmp_path / "chat_template.jinja").write_text(named["default"])
    else:
        listed = [{"name": name, "template": source} for name, source in named.items()]
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    model = Chat.load(tmp_path)
    played = rules(Environment(tools=[tide], protocol="json"), model)
    _, [(prompt, _), _, (result, _)] = play(played, TASK, CALL + END)
    assert text(model, prompt).startswith("tidetools: [")
    assert text(model, result) == f"user: <tool_response>06:40</tool_response>{END}assistant: "
    assert text(model, rules(Environment(protocol="json"), model).prompt(TASK)).startswith("system")


def test_a_template_is_always_given_tools_and_documents():
    model = chat("{{ tools is none }} {{ documents is none }} " + TEMPLATES["gemma"])
    assert text(model, model.prompt([{"role": "user", "content": "?"}])).startswith("True True ")


def test_results_reach_a_template_that_lists_tools_but_drops_their_role():
    model = chat("{{ tools | tojson }}" + TEMPLATES["r1"])
    protocol = Dialogue(Environment(tools=[tide], protocol="json"), model).protocol
    assert "06:40" in text(model, protocol.results(["06:40"], closed=True))


ORVIK = '{"name": "tide", "parameters": {"port": "Orvik"}}'


@pytest.mark.parametrize(
    ("reply", "ports"),
    [
        (f"Let me look. {ORVIK}", ["Orvik"]),
        (f"First {ORVIK};{ORVIK} and that is all.", ["Orvik", "Orvik"]),
        (f'{ORVIK} ; {{"parameters": {{"port": "a}}; {{"}}, "name": "tide"}}', ["Orvik", "a}; {"]),
        (f'With {{"x"}} and {{"x": 1}}: {ORVIK}', ["Orvik"]),
        ('The record is {"name": "Orvik"}.', []),
        ('So: {"name": "tide", "parameters": {"port": ', [None]),
    ],
)
def test_llama_3_calls_are_found_among_prose(reply, ports):
    protocol = Dialogue(Environment(tools=[tide], protocol="json"), chat("llama")).protocol
    assert [call.arguments.get("port") for call in protocol.parse(reply, closed=True)] == ports


def pair(a: int, b: str = "") -> str:
    """Takes two."""


def anything(value: object) -> str:
    """Takes any value."""


PIECES = [
    *TAGS,
    *("<pair>", "</pair>", "<anything>", "</anything>", END, "\ufdd0", "\ud800", "\x00", "é"),
    *("{", "}", "[", "]", '"', ":", ",", ";", " ", "\n", "\\", "1", "null", "NaN", "x"),
    *('{"name": "tide", ', '"arguments": ', '"parameters": ', '{"port": "x"}', '{"value": 1}'),
]
PROTOCOLS = [("qwen", "tags"), ("qwen", "search_r1"), ("qwen", "json"), ("llama", "json")]


def garbled_calls(protocol, count):
    """Valid calls in which random stretches, or none, are replaced by random pieces."""
    rng = random.Random(0)
    calls = [ToolCall("tide", {"port": "x"}), ToolCall("pair", {"a": 1, "b": "y"})]
    for _ in range(count):
        reply = protocol.write(rng.choice(calls))
        for _ in range(rng.randrange(4)):
            start = rng.randrange(len(reply) + 1)
            end = start + rng.choice([0, 1, 5, 100])
            reply = reply[:start] + "".join(rng.choices(PIECES, k=rng.randrange(6))) + reply[end:]
        yield reply


def huge_calls():
    for long in ("[" * 20_000, '{"a":' * 5_000, '{"' * 5_000, "9" * 5_000, "<tool_call>" * 2_000):
        in_call = f'{{"name": "pair", "parameters": {{"a": {long}}}}}'
        yield from (long, in_call, f"<pair>{in_call}</pair>", f"<tool_call>{in_call}</tool_call>")


@pytest.mark.parametrize(("template", "name"), PROTOCOLS)
def test_no_text_makes_a_parser_of_calls_raise(template, name):
    env = Environment(tools=[tide, pair, anything], protocol=name)
    protocol = Dialogue(env, chat(template)).protocol
    texts = [*garbled_calls(protocol, 3000), *huge_calls()]
    calls = [call for reply in texts for call in protocol.parse(reply, closed=name == "json")]
    assert all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in calls)
    assert any(call.error for call in calls) and any(not call.error for call in calls)


@pytest.mark.parametrize(("template", "name"), PROTOCOLS)
def test_no_reply_makes_an_episode_raise_or_lose_its_score(template, name):
    played = rules(Environment(tools=[tide, pair, anything], protocol=name), chat(template))
    end = END if name == "json" else ""
    calls_made = set()
    for reply in garbled_calls(played.dialogue.protocol, 200):
        step, _ = play(played, TASK, reply + end or END)
        if not step.state.episode.end:
            step = played.resume(step.state, Sampled([played.chat.end_of_turn], stopped=True))
        assert toys.score(played, step).reward in (-1, 0)
        calls_made.add(step.state.episode.calls)
    assert calls_made == {0, 1}


@pytest.mark.parametrize(("template", "name"), PROTOCOLS)
def test_any_call_is_read_back_as_it_was_written(template, name):
    env = Environment(tools=[tide, pair, anything], protocol=name)
    protocol, rng = Dialogue(env, chat(template)).protocol, random.Random(1)
    for _ in range(500):
        value = "".join(rng.choices(PIECES, k=rng.randrange(4))).strip()
        other = rng.choice([value, None, 1, [value], {"value": value}])
        for call in (
            ToolCall("tide", {"port": value}),
            ToolCall("pair", {"a": 1, "b": value}),
            ToolCall("anything", {"value": other}),
        ):
            assert protocol.parse(protocol.write(call, "So: "), closed=name == "json") == [call]


STORY = Task(
    "How many are left?",
    ("7",),
    columns={
        "Body": "A ferry has {cars}.",
        "Question": "How many are left?",
        "problem": "How many are left? ",
        "Answer": 7.0,
        "cars": 12,
        "meta": {"Ship name": b"Siv", "decks": ["a", "ü"], "note": None},
    },
)


def contents(task, model=None, **settings):
    dialogue = Dialogue(Environment(**{"system_prompt": ""} | settings), model or chat("qwen"))
    return [message["content"] for message in dialogue.messages(task, task.question)]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("{Body}", "A ferry has {cars}.\n\nHow many are left?"),
        ("{body} {Question}", "A ferry has {cars}. How many are left?"),
        ("{problem} ({cars})", "How many are left? (12)"),
        ("{question}{meta.ship_name}{meta.note} {meta.decks}", 'How many are left?Siv ["a", "ü"]'),
        (r"Cars:\n{cars} {{question}}", r"Cars:\n12 {How many are left?}"),
    ],
)
def test_a_prompt_names_columns(instruction, expected, caplog):
    assert contents(STORY, instruction=instruction) == [expected]
    assert not caplog.text


def test_the_system_prompt_names_columns_and_other_braces_are_text(caplog):
    braces = r'\boxed{cars} \boxed{} \frac{cars}{cars} x^{cars} {{cars}} {"cars": 1} {1} {'
    assert contents(STORY, system_prompt=f"{braces} {{cars}}")[0] == f"{braces} 12"
    assert placeholders(f"{braces} {{Body}} {{question}}", None, "{a.b}{Body}") == ["Body", "a.b"]
    assert not caplog.text


def test_a_missing_column_and_the_answer_stay_placeholders_with_one_warning(caplog):
    dialogue = Dialogue(Environment(instruction="{Bodyy} {answer}"), chat("qwen"))
    for _ in range(2):
        assert dialogue.messages(STORY, "?")[-1]["content"] == "{Bodyy} {answer}\n\n?"
    missing, answer = caplog.messages
    assert "{Bodyy}" in missing and "no such column" in missing and "give the answer away" in answer


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def test_a_historys_system_message_joins_ours_and_its_replies_are_not_the_policys():
    history = (said("system", "One ferry."), said("user", "Hi."), said("assistant", "Orvik?"))
    env = Environment(system_prompt="Be brief.", instruction="Q: {question}", answer_format="plain")
    step, spans = play(rules(env, chat("r1")), Task("Where?", history=history), "</think>A" + END)
    assert text(chat("r1"), spans[0][0]) == (
        f"One ferry.\n\nBe brief.<｜User｜>Hi.<｜Assistant｜>Orvik?{END}"
        "<｜User｜>Q: Where?<｜Assistant｜><think>\n"
    )
    assert step.state.episode.texts("assistant") == ["<think></think>A"]


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("tags", "assistant: <tide>Orvik</tide> <result>\n06:40\n</result>Early."),
        (
            "json",
            f"assistant: {CALL}{END}user: <tool_response>\n06:40\n</tool_response>{END}"
            "assistant: Early.",
        ),
    ],
)
def test_a_historys_calls_are_written_in_the_protocol(protocol, expected):
    call = {"function": {"name": "tide", "arguments": '{"port": "Orvik"}'}}
    history = (
        said("user", "When?"),
        said("assistant", None, tool_calls=[call]),
        said("tool", "06:40"),
        said("assistant", "Early."),
    )
    played = rules(Environment(tools=[tide], protocol=protocol), chat("gemma"))
    prompt = text(chat("gemma"), played.prompt(Task("And?", history=history)))
    assert prompt.endswith(f"user: When?{END}{expected}{END}user: And?{END}assistant: ")
