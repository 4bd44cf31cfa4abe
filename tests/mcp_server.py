"""A real MCP server. With a port, it serves HTTP on loopback; without, standard input."""

import os
import sys

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server, notes = MCPServer("notes", log_level="CRITICAL"), []


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def read(index: int) -> str:
    """Reads a note."""
    return notes[index]


@server.tool()
def write(text: str) -> str:
    """Adds a note."""
    if text == "die":
        os._exit(1)
    notes.append(os.environ.get("PREFIX", "") + text)
    return f"{len(notes)} notes"


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
