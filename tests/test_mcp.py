import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from agentrl_jax.base.errors import Halt, UsageError
from agentrl_jax.envs import Environment
from agentrl_jax.tools.mcp_servers import mcp_tools
from tests.toys import END, json_call, play, roomy

SERVER = str(Path(__file__).with_name("mcp_server.py"))


def results(tools, *calls):
    rules = roomy(Environment(tools=tools, protocol="json"))
    return play(rules, "".join(calls) + END).state.episode.texts("tool")


def test_a_server_from_a_settings_file(tmp_path):
    settings = {"command": sys.executable, "args": [SERVER], "env": {"PREFIX": ">"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"notes": settings}}))
    tools = mcp_tools(str(tmp_path / "mcp.json"))
    assert {tool.schema.name: tool.side_effects for tool in tools} == {"read": False, "write": True}
    reads = (json_call("read", index=index) for index in (0, 5, "x"))
    wrote, read, failed, invalid = results(tools, json_call("write", text="a"), *reads)
    assert (wrote, read, invalid) == ("1 notes", ">a", "Error: 'x' is not of type 'integer'")
    assert failed.startswith("Error: RuntimeError")
    assert play(roomy(Environment(tools=tools)), "<read>0</read>").state.episode.texts("tool") == [
        ">a"
    ]
    with pytest.raises(Halt, match="'notes' is gone"):
        results(tools, json_call("write", text="die"))


def test_a_server_over_http():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, SERVER, str(port)]) as server:
        try:
            while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.1)
            tools = mcp_tools(f"http://127.0.0.1:{port}/mcp", read_only=True)
            assert not any(tool.side_effects for tool in tools)
            assert results(tools, json_call("write", text="a")) == ["1 notes"]
        finally:
            server.kill()
    with pytest.raises(Halt, match="is gone"):
        results(tools, json_call("read", index=0))


@pytest.mark.parametrize("servers", ["no-such-program", f"{sys.executable} -c pass", "none.json"])
def test_a_server_that_does_not_start_is_named(servers):
    with pytest.raises(UsageError, match=r"Cannot (reach the MCP server|read `mcp)"):
        mcp_tools(servers)
