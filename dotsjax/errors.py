"""Errors whose message, one line, is all that a user needs."""

import contextlib
import difflib
import errno
import os
from collections.abc import Iterable, Iterator

from pydantic import ValidationError


class DotsError(Exception):
    """Base of every error that dotsjax raises on purpose."""


class InputError(DotsError, ValueError):
    """A request, option or file cannot be used as given."""


class CheckpointError(DotsError):
    """A checkpoint is missing, unreachable, damaged or not this model's."""


class GenerationError(DotsError):
    """A valid request produced no usable audio."""


class DeviceError(GenerationError):
    """An engine step failed, and with it every request in that engine."""


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likely one, or all of them."""
    known = sorted(choices)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(known)}"


def format_error(error: BaseException) -> str:
    """What went wrong, without a traceback or line breaks."""
    if isinstance(error, ValidationError):
        error_messages = [
            (".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")) for e in error.errors()
        ]
        return "; ".join(f"{place}: {message}" if place else message for place, message in error_messages)
    text = " ".join(str(error).split())
    return text if isinstance(error, DotsError | OSError) else f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def report_write_errors(name: object, *library_errors: type[Exception]) -> Iterator[None]:
    """Raises an `OSError` that names the target and the cause, which native libraries bury in a long message."""
    error_types: tuple[type[Exception], ...] = (OSError, *library_errors)
    try:
        yield
    except error_types as error:
        message = format_error(error)
        causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES))
        cause = next((cause for cause in causes if cause in message), message[:200])
        raise OSError(f"cannot write {name}: {cause}") from error
