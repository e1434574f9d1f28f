"""`dotsjax demo`."""

import argparse
import os
import time
from typing import Any

from dotsjax.cli import flags
from dotsjax.cli.console import ProgressBar, print_status


def register(commands: Any) -> None:
    parser = flags.add_command(commands, "demo", "hear a tiny bundled model make each kind of edit, offline", run)
    parser.add_argument("--output-dir", default="demo", help="where the audio and the page go (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    started = time.perf_counter()
    with ProgressBar("loading and compiling") as progress_bar:
        from dotsjax.demo import PAGE, run_demo

        stats, error_messages = run_demo(
            arguments.output_dir,
            lambda t: progress_bar.show(f"{t.done_count}/{t.row_count} edits", t.done_count, t.row_count),
        )
    for error in error_messages:
        print_status(f"failed: {error}")
    print_status(
        f"{stats.generated_count} made, {stats.reused_count} kept, {stats.failed_count} failed "
        f"in {time.perf_counter() - started:.0f} s; "
        f"open {os.path.join(arguments.output_dir, PAGE)} to listen"
    )
    return 1 if stats.failed_count else 0
