"""`dotsjax prepare`."""

import argparse
import time
from typing import Any

from dotsjax.cli import flags
from dotsjax.cli.console import ProgressBar, print_status
from dotsjax.errors import InputError
from dotsjax.jobs.runner import JobStats
from dotsjax.runtime.distributed import initialize_distributed


def register(commands: Any) -> None:
    parser = flags.add_command(commands, "prepare", "encode utterances and edit pairs for training, resuming", run)
    parser.add_argument("inputs", nargs="+", help="manifests, or Parquet files or directories of the authors' pipeline")
    parser.add_argument("--output-dir", required=True, help="where the shards go")
    flags.add_checkpoint_flags(parser)
    for name in ("--at-least", "--at-most"):
        parser.add_argument(
            name, action="append", default=[], type=_parse_bound, metavar="SCORE=VALUE", help="keep only such rows"
        )
    parser.add_argument("--noise", help="a directory, manifest or file of noise, to store noisy versions of each pair")
    parser.add_argument("--noise-variants", type=int, help="noisy versions of each pair (default: 2)")
    parser.add_argument("--snr", nargs=2, type=float, metavar=("LOW", "HIGH"), help="in dB (default: 10 20)")
    parser.add_argument("--held-out", type=float, help="the share that is kept for validation (default: 0.01)")
    parser.add_argument("--shard-rows", type=int, help="rows in a shard, the unit of resuming (default: 1024)")
    parser.add_argument("--seed", type=int, help="for the noise and the held-out share (default: 0)")
    flags.add_host_flags(parser)


def _parse_bound(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip().lower(), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a score and a number, such as wer=0.05") from None


def run(arguments: argparse.Namespace) -> int:
    host_index, host_count = initialize_distributed(
        arguments.coordinator, arguments.num_processes, arguments.process_id
    )
    from dotsjax.checkpoint.sources import open_checkpoint
    from dotsjax.prepare.config import PrepareConfig
    from dotsjax.prepare.job import PrepareJob

    names = "noise_variants", "snr", "held_out", "shard_rows", "seed"
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if arguments.noise is None and given.keys() & {"noise_variants", "snr"}:
        raise InputError("--noise-variants and --snr need --noise")
    config = PrepareConfig(at_least=dict(arguments.at_least), at_most=dict(arguments.at_most), **given)
    job = PrepareJob(
        arguments.inputs,
        arguments.output_dir,
        config,
        noise=arguments.noise,
        host_index=host_index,
        host_count=host_count,
    )
    checkpoint, started = open_checkpoint(arguments.model_name_or_path, arguments.revision), time.perf_counter()

    def format_speed(stats: JobStats) -> str:
        seconds = time.perf_counter() - started - job.timing_stats.compile_seconds
        return f"{stats.audio_seconds / seconds:.1f} audio s/s"

    with ProgressBar("loading and compiling") as progress_bar:
        stats = job.run(
            checkpoint,
            lambda p: progress_bar.show(
                f"{p.done_count}/{p.row_count} rows, {format_speed(p)}", p.done_count, p.row_count
            ),
        )
    timing = (
        f"{stats.audio_seconds:.0f} s of audio encoded ({format_speed(stats)}), "
        f"compile {job.timing_stats.compile_seconds:.1f} s"
    )
    if not stats.is_merged:
        print_status(
            f"host {host_index} of {host_count} is done, and the last to finish completes the directory; {timing}"
        )
        return 0
    if (summary := job.summary)["skipped"]:
        causes = ", ".join(f"{count} {cause}" for cause, count in summary["skipped"].items())
        print_status(f"skipped {causes} (see skipped.jsonl)")
    counts = ", ".join(f"{count} {name}" for name, count in summary["examples"].items())
    print_status(f"{arguments.output_dir} holds {summary['target_hours']:.2f} hours: {counts}; {timing}")
    return 0
