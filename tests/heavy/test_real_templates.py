"""Our episodes have the text that each family's published chat template gives them.

The templates are those that TRL ships. The tokenizer has bytes, and each family's special tokens.
"""

import subprocess

import pytest

from agentrl_jax.text.chat import Chat
from agentrl_jax.text.native import native_protocol
from agentrl_jax.text.protocols import ToolCall, ToolSchema
from agentrl_jax.text.tokenizer import load_tokenizer
from tests.heavy.parity import PYTHONS
from tests.templates import write_tokenizer

CHATML = ("<|im_start|>", "<|im_end|>")
GEMMA = ("<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", '<|"|>')
GEMMA += ("<|tool_response>", "<tool_response|>", "<|channel>", "<channel|>")
SPECIAL = {"qwen3_5_nothink": CHATML, "olmo3_instruct": CHATML, "gemma4": GEMMA, "gemma4_v5": GEMMA}
TYPES = {"q": {"type": "string"}, "n": {"type": "integer"}}
FIND = ToolSchema("find", "Finds.", {"type": "object", "properties": TYPES})
CALLS = [ToolCall("find", {"n": 3, "q": 'a "b"\nc'}), ToolCall("find", {"q": "7"})]
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where?"}]


@pytest.fixture(params=SPECIAL)
def chat(request, tmp_path):
    script = "import importlib.util as u; print(u.find_spec('trl').submodule_search_locations[0])"
    package = subprocess.check_output([PYTHONS[5], "-c", script], text=True).strip()
    with open(f"{package}/chat_templates/{request.param}.jinja") as file:
        template = file.read()
    write_tokenizer(tmp_path, special=SPECIAL[request.param])
    variables = {"bos_token": "", "eos_token": SPECIAL[request.param][1]}
    return Chat(load_tokenizer(tmp_path), template, [], variables)


def test_an_episode_with_two_calls(chat):
    protocol = native_protocol(chat, [FIND])
    (reply,) = protocol.write_all(CALLS, "")
    sampled = [*chat.encode(reply), chat.end_of(reply)]
    assert sampled[-1] in chat.eos_ids
    assert protocol.parse(chat.decode(sampled), closed=True) == CALLS
    results = protocol.results(["Kraków", "Gdańsk"], closed=True, names=["find", "find"])
    tokens = [*protocol.prompt(ASKED), *sampled, *results]

    calls = [
        {"id": str(i), "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
        for i, x in enumerate(CALLS)
    ]
    answers = [
        {"role": "tool", "tool_call_id": str(i), "content": text}
        for i, text in enumerate(["Kraków", "Gdańsk"])
    ]
    messages = [*ASKED, {"role": "assistant", "content": "", "tool_calls": calls}, *answers]
    offering = chat.with_tools([{"type": "function", "function": FIND._asdict()}])
    wanted = offering.render(messages, add_generation_prompt=True)
    assert chat.tokenizer.decode(tokens, special=True) == wanted
    assert protocol.prompt([*ASKED, {"role": "assistant", "content": reply}, *answers]) == tokens


def test_a_result_cannot_spell_a_special_token(chat):
    protocol, special = native_protocol(chat, [FIND]), chat.tokenizer.special

    def special_in(text):
        return [x for x in protocol.results([text], closed=True) if x in special.values()]

    assert special_in("".join(special)) == special_in("plain")


@pytest.mark.parametrize("chat", ["gemma4"], indirect=True)
def test_gemmas_channel_is_its_thinking(chat):
    tokens = chat.tokenizer.encode("<|channel>thought\nHm.<channel|>Yes.", special=True)
    assert chat.decode(tokens) == "<think>Hm.</think>Yes."
    assert chat.encode("<think>Hm.</think>Yes.") == tokens
