"""Whether a Python program is told what is running. Logging is global, so each has a process."""

import subprocess
import sys

import pytest

SLOW_WORK = """
import logging
from agentrl_jax.base import progress
{setup}
with progress.activity("growing trees"):
    progress.break_silence(progress._status.began + 60)
"""
LINE = "growing trees (60 s so far)\n"


@pytest.mark.parametrize(
    ("setup", "shown"),
    [
        ("", LINE),
        ("import absl.logging; absl.logging.info('Orbax logs like this.')", LINE),
        ("logging.getLogger('agentrl_jax').setLevel('WARNING')", ""),
        ("logging.basicConfig(level='INFO', format='> %(message)s')", "> " + LINE),
    ],
)
def test_slow_work_is_named_unless_the_program_has_set_up_logging(setup, shown):
    command = [sys.executable, "-c", SLOW_WORK.format(setup=setup)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == shown
