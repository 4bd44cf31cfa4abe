"""Writing a JAX trace to a local or remote folder."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from agentrl_jax.parallel import hosts
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.storage import write_whole

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def traced(run: RunFolder) -> Iterator[None]:
    """Traces the first host's devices and annotated functions into the run's `profile/`."""
    if not hosts.is_first():
        yield
        return
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would record, and slow down, every Python call.
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch, profiler_options=options):
            yield
        with run.writing():
            for path in filter(Path.is_file, Path(scratch).rglob("*")):
                write_whole(run.profile / path.relative_to(scratch), path.read_bytes())
    _log.info("To see the trace: pip install xprof; xprof %s", run.profile)
