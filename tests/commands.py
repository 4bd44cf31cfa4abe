"""Running `agentrl` from tests."""

import contextlib
import io
import json

from agentrl_jax.cli.flags import as_arguments
from agentrl_jax.cli.main import main


def agentrl(command, *arguments, **flags):
    """Runs a command in this process, and returns the JSON on its last line."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([command, *arguments, *as_arguments(flags)])
    return json.loads(output.getvalue().splitlines()[-1])
