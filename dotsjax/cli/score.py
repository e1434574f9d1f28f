"""`dotsjax score`."""

import argparse
import dataclasses
import time
from typing import Any

from dotsjax.analysis.dependencies import MODEL_MODULES, SIGNAL_MODULES, require_modules
from dotsjax.cli import flags
from dotsjax.cli.console import ProgressBar, print_status
from dotsjax.constants import PAGE_CASES, SPEAKER_ENCODER
from dotsjax.errors import CheckpointError
from dotsjax.storage.paths import as_path


def register(commands: Any) -> None:
    parser = flags.add_command(commands, "score", "score a run as doteBench does, beside the identity baseline", run)
    parser.add_argument("run_directory", metavar="RUN", help="an output directory of batch or pairs")
    parser.add_argument("--output-dir", help="where score.json and score.html go (default: RUN)")
    parser.add_argument(
        "--page-cases", type=flags.positive, default=PAGE_CASES, help="show this many, the worst (default: %(default)s)"
    )
    analysis_models = flags.add_analysis_model_flags(parser)
    analysis_models.add_argument("--speaker-encoder", help=f"an x-vector model, or none (default: {SPEAKER_ENCODER})")
    analysis_models.add_argument("--emotion-classifier", help="an audio classifier whose labels are emotions")
    analysis_models.add_argument(
        "--quality-predictor", help="an audio model with one output, such as a mean opinion score"
    )


def run(arguments: argparse.Namespace) -> int:
    require_modules(*SIGNAL_MODULES, *MODEL_MODULES)
    from rich.console import Console
    from rich.table import Table

    from dotsjax.analysis.models import AnalysisModelConfig, AnalysisModels
    from dotsjax.audio.synthetic import synthesize_test_audio
    from dotsjax.audio.waveform import Recording
    from dotsjax.evaluation.cases import read_cases
    from dotsjax.evaluation.job import SCORE_LAYOUT, score_run
    from dotsjax.evaluation.report import OVERALL, format_table

    read_cases(as_path(arguments.run_directory))  # a wrong directory is refused before any model loads
    SCORE_LAYOUT.check_ownership(as_path(arguments.output_dir or arguments.run_directory))
    speaker, started = arguments.speaker_encoder or SPEAKER_ENCODER, time.perf_counter()
    others = arguments.emotion_classifier, arguments.quality_predictor
    analysis_models = AnalysisModels(
        AnalysisModelConfig(
            arguments.aligner, arguments.recognizer, None if speaker.lower() == "none" else speaker, *others
        )
    )
    try:
        analysis_models.embed_speaker(Recording(synthesize_test_audio(1, 16_000), 16_000))
    except CheckpointError as error:
        if arguments.speaker_encoder:
            raise
        print_status(f"speaker similarity is not measured: {error}")
        analysis_models.config = dataclasses.replace(analysis_models.config, speaker_encoder=None)
    with ProgressBar("loading the analysis models") as progress_bar:
        report = score_run(
            arguments.run_directory,
            analysis_models,
            arguments.output_dir,
            page_cases=arguments.page_cases,
            progress=lambda done, total: progress_bar.show(f"{done}/{total} cases", done, total),
        )
    header, *rows = format_table(report["summary"][OVERALL])
    shown = Table(*header, box=None)
    for row in rows:
        shown.add_row(*row)
    Console().print(shown)
    if unscored := report["unscored"]:
        print_status(f"{len(unscored)} rows could not be scored; first, {unscored[0]['id']}: {unscored[0]['reason']}")
    print_status(
        f"wrote score.json and score.html in {arguments.output_dir or arguments.run_directory}; "
        f"{time.perf_counter() - started:.1f} s, of which the analysis models "
        f"loaded for {analysis_models.load_seconds:.1f} s and ran for {analysis_models.seconds:.1f} s"
    )
    return 0
