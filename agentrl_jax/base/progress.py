"""Live progress on stderr: log lines, under which a terminal also shows a bar."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 3.0
_SHOWN = ("loss", "reward", "em", "calls_per_path", "entropy", "eval_em", "step_s")
_TROUBLE = (
    "tool_failures",
    "scorer_failures",
    "skipped_updates",
    "overlong_prompts",
    "overlong_examples",
    "evictions",
)


@contextlib.contextmanager
def progress(
    label: str, total: int, done: int = 0, by: str | None = None
) -> Iterator[Callable[..., None]]:
    """Yields `advance(metrics)`, which adds 1, or the metric `by`. Trouble is always shown."""
    last_line = -_SECONDS_BETWEEN_LINES

    with _bar(label, total, done) as move_bar:

        def advance(metrics: Mapping[str, Any] | None = None) -> None:
            nonlocal done, last_line
            now, metrics = time.monotonic(), metrics or {}
            move_bar(done := done + (metrics[by] if by else 1))
            trouble = [f"{name} {metrics[name]}" for name in _TROUBLE if metrics.get(name)]
            due = now - last_line >= _SECONDS_BETWEEN_LINES or done >= total
            if due or trouble or "eval_em" in metrics:
                last_line = now
                shown = [f"{name} {metrics[name]:.3f}" for name in _SHOWN if name in metrics]
                _log.info("  ".join([f"{label} {done}/{total}", *shown, *trouble]))

        yield advance


@contextlib.contextmanager
def _bar(label: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda done: bar.update(task, completed=done)
