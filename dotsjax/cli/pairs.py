"""`dotsjax pairs`."""

import argparse
import time
from typing import Any

from dotsjax.analysis.dependencies import SIGNAL_MODULES, require_modules
from dotsjax.cli import flags
from dotsjax.cli.console import ProgressBar, print_status
from dotsjax.constants import PAIR_FAMILIES, PAIRS_FILE
from dotsjax.runtime.distributed import initialize_distributed


def register(commands: Any) -> None:
    parser = flags.add_command(commands, "pairs", "make edit pairs from recordings and transcripts, resuming", run)
    parser.add_argument("manifest", help="rows of audio and text; optionally id, speaker, emotion, language and words")
    parser.add_argument("--output-dir", required=True, help=f"where {PAIRS_FILE} and audio/ go")
    parser.add_argument(
        "--family", nargs="+", action="extend", default=[], choices=PAIR_FAMILIES, type=str.lower, help="default: all"
    )
    parser.add_argument("--variants", type=int, default=1, help="attempts for each row and family (default: 1)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=flags.positive, help="processes for the signal work (default: every core)")
    parser.add_argument("--model", help="a checkpoint that speaks substitutions (default: borrow the speaker's words)")
    flags.add_analysis_model_flags(parser)
    flags.add_host_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    require_modules(*SIGNAL_MODULES)
    host_index, host_count = initialize_distributed(
        arguments.coordinator, arguments.num_processes, arguments.process_id
    )
    import dotsjax
    from dotsjax.analysis.models import AnalysisModelConfig, AnalysisModels
    from dotsjax.pairs.job import PairJob

    analysis_models = AnalysisModels(
        AnalysisModelConfig(arguments.aligner, "" if arguments.recognizer.lower() == "none" else arguments.recognizer)
    )
    chosen = {"families": arguments.family, "variants": arguments.variants, "seed": arguments.seed}
    job = PairJob(
        arguments.manifest,
        arguments.output_dir,
        analysis_models,
        **chosen,
        host_index=host_index,
        host_count=host_count,
    )
    with ProgressBar("loading") as progress_bar:
        model, started = dotsjax.load(arguments.model) if arguments.model else None, time.perf_counter()
        stats = job.run(
            model,
            arguments.workers,
            lambda t: progress_bar.show(f"{t.done_count}/{t.row_count} rows", t.done_count, t.row_count),
        )
    timing = (
        f"{stats.audio_seconds:.0f} s of audio made in {time.perf_counter() - started:.1f} s, of which the analysis "
        f"models loaded for {analysis_models.load_seconds:.1f} s and ran for {analysis_models.seconds:.1f} s"
    )
    if not stats.is_merged:
        print_status(f"host {host_index} of {host_count} is done, and the last to finish writes {PAIRS_FILE}; {timing}")
        return 0
    if causes := ", ".join(f"{count} {cause}" for cause, count in job.rejection_counts.most_common()):
        print_status(f"rejected {causes} (see rejected.jsonl)")
    counts = ", ".join(f"{count} {family}" for family, count in job.pair_counts.items())
    print_status(f"{arguments.output_dir} holds {job.pair_counts.total()} pairs{counts and ': ' + counts}; {timing}")
    return 0 if job.pair_counts else 1
