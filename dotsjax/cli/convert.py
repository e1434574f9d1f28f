"""`dotsjax convert` and `dotsjax export`."""

import argparse
import functools
from typing import Any

import dotsjax
from dotsjax.cli import flags
from dotsjax.cli.console import ProgressBar, print_status

_SUMMARIES = {
    "convert": "write a checkpoint as a dotsjax (Orbax) folder",
    "export": "write a checkpoint as a directory that the PyTorch reference loads",
}


def register(commands: Any) -> None:
    for name, summary in _SUMMARIES.items():
        parser = flags.add_command(commands, name, summary, functools.partial(run, name))
        parser.add_argument("source", help="a Hub id, or a PyTorch, dotsjax or run directory")
        parser.add_argument("destination", help="the directory to make")
        parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint that is already there")
        flags.add_revision_flag(parser)


def run(name: str, arguments: argparse.Namespace) -> int:
    with ProgressBar(f"writing {arguments.destination}"):
        getattr(dotsjax, name)(
            arguments.source, arguments.destination, revision=arguments.revision, overwrite=arguments.overwrite
        )
    print_status(f"wrote {arguments.destination}")
    return 0
