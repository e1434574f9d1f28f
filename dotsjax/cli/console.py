"""Messages and progress, all on stderr."""

import functools
import logging
import sys
import time
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_LOG_EVERY_SECONDS = 30


def print_status(message: str) -> None:
    """Print one line. Control characters in users' text are shown, not obeyed."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in message)
    print(f"dotsjax: {shown}", file=sys.stderr, flush=True)


class _StatusHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_status(record.getMessage())


@functools.cache
def print_info_logs() -> None:
    """Show what the package logs at level INFO and above."""
    logger = logging.getLogger("dotsjax")
    logger.addHandler(_StatusHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


class ProgressBar:
    """A progress bar on a terminal, and an occasional line in a log."""

    def __init__(self, text: str) -> None:
        columns = SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        self._live = sys.stderr.isatty()
        self._bar = Progress(*columns, console=Console(stderr=True), transient=True)
        self._task = self._bar.add_task(text, total=None)
        self._logged = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if self._live:
            self._bar.stop()

    def show(self, text: str, done: float | None = None, total: float | None = None) -> None:
        if self._live:
            self._bar.update(self._task, description=text, completed=done, total=total)
        elif time.monotonic() - self._logged > _LOG_EVERY_SECONDS:
            self._logged = time.monotonic()
            print_status(text)
