"""A chat template that shows tools, made from one that knows none.

`JsonProtocol` explains tools to such a model by itself. A server has only the template, so an
export needs one that writes the same text.
"""

import json
from pathlib import Path

from agentrl_jax.text.native import STAND_IN
from agentrl_jax.text.templates import TEMPLATE_FILES, read_templates

# It rewrites `messages` into the three plain roles. The model's own template follows it.
_PREAMBLE = r"""
{%- set plain = namespace(messages=[], text="", results="") -%}
{%- if tools -%}
  {%- set plain.text = BEFORE_TOOLS -%}
  {%- for tool in tools -%}
    {%- set plain.text = plain.text + ("" if loop.first else "\n") + (tool | tojson) -%}
  {%- endfor -%}
  {%- set plain.text = plain.text + AFTER_TOOLS -%}
  {%- if messages[0].role == "system" -%}
    {%- set plain.text = messages[0].content + "\n\n" + plain.text -%}
  {%- endif -%}
  {%- set plain.messages = [{"role": "system", "content": plain.text}] -%}
{%- endif -%}
{%- for message in messages -%}
  {%- if message.role == "tool" -%}
    {%- set plain.results = plain.results + ("\n" if plain.results else "") -%}
    {%- set plain.results = plain.results + "<tool_response>\n" + message.content -%}
    {%- set plain.results = plain.results + "\n</tool_response>" -%}
    {%- if loop.last or messages[loop.index0 + 1].role != "tool" -%}
      {%- set plain.messages = plain.messages + [{"role": "user", "content": plain.results}] -%}
      {%- set plain.results = "" -%}
    {%- endif -%}
  {%- elif not (tools and loop.first and message.role == "system") -%}
    {%- set plain.text = message.content or "" -%}
    {%- for call in message.tool_calls or [] -%}
      {%- if plain.text and not plain.text.endswith("\n") -%}
        {%- set plain.text = plain.text + "\n" -%}
      {%- endif -%}
      {%- set arguments = call.function.arguments -%}
      {%- set plain.text = plain.text + '<tool_call>\n{"name": "' + call.function.name -%}
      {%- set plain.text = plain.text + '", "arguments": ' -%}
      {%- set spelt = arguments if arguments is string else arguments | tojson -%}
      {%- set plain.text = plain.text + spelt + "}\n</tool_call>" -%}
    {%- endfor -%}
    {%- set plain.messages = plain.messages + [{"role": message.role, "content": plain.text}] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = plain.messages %}
""".lstrip()


def with_tools(template: str) -> str:
    before, after = STAND_IN.format(tools="\0").split("\0")
    preamble = _PREAMBLE.replace("BEFORE_TOOLS", json.dumps(before))
    return preamble.replace("AFTER_TOOLS", json.dumps(after)) + template


def add_to(folder: Path) -> None:
    """Replaces a model folder's template. Servers differ in which of its two places they read."""
    config_file = folder / "tokenizer_config.json"
    config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    template = with_tools(read_templates(folder, config)["default"])
    (folder / TEMPLATE_FILES["default"]).write_text(template, "utf-8")
    config_file.write_text(json.dumps(config | {"chat_template": template}, indent=2), "utf-8")
