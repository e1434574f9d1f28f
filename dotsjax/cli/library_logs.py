"""Keeps libraries from burying the one line that reports an error."""

import asyncio
import functools
import inspect
import logging
from typing import Any


@functools.cache
def silence_library_logs() -> None:
    """For the rest of the process, since background writes go on failing after the command has ended."""
    # Orbax logs a failed write for every tensor and thread, and then raises it.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    logging.getLogger("absl").addFilter(lambda record: not record.getMessage().startswith("[process="))
    _ignore_late_native_callbacks()


def _ignore_late_native_callbacks() -> None:
    """Orbax closes its event loop at the first failed write. TensorStore's threads then print a traceback for each
    write that is still in flight, and no logger or hook can intercept it."""
    schedule = asyncio.BaseEventLoop.call_soon_threadsafe

    @functools.wraps(schedule)
    def schedule_unless_late(loop: asyncio.BaseEventLoop, *arguments: Any, **options: Any) -> Any:
        try:
            return schedule(loop, *arguments, **options)
        except RuntimeError:
            has_python_caller = (frame := inspect.currentframe()) and frame.f_back
            if has_python_caller or not loop.is_closed():
                raise
            return None

    asyncio.BaseEventLoop.call_soon_threadsafe = schedule_unless_late  # type: ignore[method-assign, assignment]
