"""`dotsjax batch`."""

import argparse
import functools
import time
from typing import Any

from dotsjax.batch.dotebench import DoteBenchManifest, is_dotebench
from dotsjax.batch.items import BatchManifest
from dotsjax.batch.job import BatchJob
from dotsjax.cli import flags
from dotsjax.cli.console import ProgressBar, print_status
from dotsjax.errors import InputError
from dotsjax.inference.requests import PATH_FIELDS, Edit, GenerationOptions, Speak
from dotsjax.jobs.runner import JobStats
from dotsjax.runtime.distributed import initialize_distributed
from dotsjax.storage.paths import resolve_path


def register(commands: Any) -> None:
    parser = flags.add_command(commands, "batch", "generate every row of a manifest, resuming earlier runs", run)
    parser.add_argument(
        "manifest",
        help="JSON Lines, CSV or TSV, with the options of edit or speak; or doteBench's",
    )
    parser.add_argument("--output-dir", required=True, help="where audio/<id>.wav and results.jsonl go")
    parser.add_argument("--slots", type=int, help="the batch size of each device (default: planned from its memory)")
    flags.add_request_flags(parser, Edit, Speak, required=False)
    flags.add_model_flags(parser)
    flags.add_host_flags(parser)
    dotebench = parser.add_argument_group("doteBench")
    dotebench.add_argument(
        "--audio-root", help="the directory that holds audio/ (default: the nearest above the manifest)"
    )
    dotebench.add_argument(
        "--dataset-version", help="that of the evaluator (default: from release/shards.json, or v1_1)"
    )


def run(arguments: argparse.Namespace) -> int:
    shared = GenerationOptions(**flags.request_fields(arguments, GenerationOptions))
    given = flags.request_fields(arguments, Edit, Speak)
    defaults = {
        name: resolve_path(value) if name in PATH_FIELDS else value for name, value in given.items() if name != "seed"
    }
    host_index, host_count = initialize_distributed(
        arguments.coordinator, arguments.num_processes, arguments.process_id
    )
    dotebench = (
        DoteBenchManifest(arguments.manifest, arguments.audio_root, arguments.dataset_version)
        if is_dotebench(arguments.manifest)
        else None
    )
    if not dotebench and (arguments.audio_root or arguments.dataset_version):
        raise InputError(f"--audio-root and --dataset-version are for doteBench, and {arguments.manifest} is not its")
    manifest = BatchManifest(arguments.manifest, defaults, shared.seed, dotebench)
    job = BatchJob(
        manifest, arguments.output_dir, subtype=arguments.subtype, host_index=host_index, host_count=host_count
    )
    if manifest.metadata_columns:
        print_status(
            f"copied to the results, with no effect on the audio: {', '.join(sorted(manifest.metadata_columns)):.300}"
        )
    model, started = functools.cache(lambda: flags.open_model(arguments)), time.perf_counter()

    def get_run_seconds() -> float:
        return time.perf_counter() - started - model().timing_stats.load_seconds - model().timing_stats.compile_seconds

    def format_speed(stats: JobStats) -> str:
        return f"{stats.audio_seconds / get_run_seconds():.2f} audio s/s"

    with ProgressBar("loading and compiling") as progress_bar:

        def show_progress(stats: JobStats) -> None:
            progress_bar.show(
                f"{stats.done_count}/{stats.row_count} items, {stats.failed_count} failed, {format_speed(stats)}",
                stats.done_count,
                stats.row_count,
            )

        stats = job.run(model, arguments.slots, show_progress)
    for error in job.error_messages:
        print_status(f"failed: {error}")
    if job.truncated_count:
        print_status(f"{job.truncated_count} stopped at max_generate_length, so their speech may be cut short")
    location = (
        job.files.results
        if stats.is_merged
        else f"host {host_index} of {host_count}; the last to finish writes results.jsonl"
    )
    timing_stats = model().timing_stats
    print_status(
        f"{stats.generated_count} made, {stats.reused_count} kept, {stats.failed_count} failed ({location}); "
        f"load {timing_stats.load_seconds:.1f} s, "
        f"compile {timing_stats.compile_seconds:.1f} s, "
        f"run {get_run_seconds():.1f} s ({format_speed(stats)})"
    )
    return 1 if stats.failed_count else 0
