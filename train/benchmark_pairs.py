"""Times `dotsjax pairs` and `dotsjax score` on one core, apart from their judges, at two sizes.

    python train/benchmark_pairs.py MANIFEST --aligner facebook/wav2vec2-base-960h --recognizer openai/whisper-base

The manifest's rows are aligned once, then repeated under other ids with those timestamps.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from dotsjax.analysis.models import AnalysisModelConfig, AnalysisModels
from dotsjax.cli.flags import add_analysis_model_flags
from dotsjax.evaluation.job import score_run
from dotsjax.pairs.job import PairJob
from dotsjax.pairs.utterances import align, read_utterances
from infer.benchmark import report


def aligned_rows(manifest: str, analysis_models: AnalysisModels) -> list[dict[str, Any]]:
    rows = []
    for utterance in read_utterances(manifest):
        speech = align(utterance, analysis_models)
        words = [{"word": speech.text[first:end], "start": a, "end": b} for first, end, a, b in speech.words]
        rows.append(utterance.row.fields | {"audio": os.path.abspath(utterance.audio), "words": words})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest")
    add_analysis_model_flags(parser)
    options = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    analysis_models = AnalysisModels(AnalysisModelConfig(options.aligner, options.recognizer))
    rows = aligned_rows(options.manifest, analysis_models)

    def clock() -> tuple[float, float]:
        return time.perf_counter() - analysis_models.load_seconds, analysis_models.seconds

    def since(start: tuple[float, float]) -> dict[str, float]:
        return {"seconds": round(clock()[0] - start[0], 2), "judges_seconds": round(clock()[1] - start[1], 2)}

    for families, copies, scored in (
        (["pause", "prosody"], 1, True),
        (["pause", "prosody"], 4, True),
        (["pause", "prosody"], 40, False),
        (["text"], 2, False),
    ):
        with tempfile.TemporaryDirectory() as directory:
            copied = [row | {"id": f"{n}-{copy}"} for copy in range(copies) for n, row in enumerate(rows)]
            (manifest := Path(directory, "rows.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in copied))
            start = clock()
            stats = (job := PairJob(manifest, directory, analysis_models, families=families)).run()
            times = since(start)
            speed = round(stats.audio_seconds / times["seconds"], 1)
            report(rows=len(copied), pairs=job.pair_counts, rejected=job.rejection_counts, real_time=speed, **times)
            if scored:
                start = clock()
                report(scored=len(score_run(directory, analysis_models)["cases"]), **since(start))


if __name__ == "__main__":
    main()
