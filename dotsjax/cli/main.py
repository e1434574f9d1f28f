"""Chooses the command, and turns errors into one line."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from dotsjax import __version__
from dotsjax.cli import batch, convert, demo, doctor, generate, pairs, prepare, score, train
from dotsjax.cli.console import print_status
from dotsjax.cli.library_logs import silence_library_logs
from dotsjax.errors import InputError, format_error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="dotsjax", description="Edit and generate speech with dots.tts.edit and dots.tts.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (demo, generate, batch, convert, pairs, prepare, train, score, doctor):
        module.register(commands)
    if not os.environ.get("DOTSJAX_TRACEBACK"):
        silence_library_logs()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_status(f"warning: {message}")
            # Overrides of a training config may stand anywhere among the flags.
            arguments, remaining = parser.parse_known_args(argv)
            if unknown := [
                argument for argument in remaining if argument.startswith("-") or not hasattr(arguments, "overrides")
            ]:
                parser.error(f"unrecognized arguments: {' '.join(unknown)}")
            arguments.overrides = [*getattr(arguments, "overrides", ()), *remaining]
            return arguments.run(arguments)
    except Exception as error:  # also those of the device and of buckets, which have no common base
        if os.environ.get("DOTSJAX_TRACEBACK"):
            raise
        print_status(f"error: {format_error(error)}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        print_status("interrupted")
        return 130
