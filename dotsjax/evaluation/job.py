"""The `score` job: a run directory in, `score.json` and `score.html` out."""

import json
import os
from collections.abc import Callable
from typing import Any

from dotsjax.analysis.models import AnalysisModels
from dotsjax.constants import ALIGNERS, PAGE_CASES
from dotsjax.errors import InputError, format_error
from dotsjax.evaluation.cases import read_cases
from dotsjax.evaluation.integrity import RecordChecker
from dotsjax.evaluation.page import page
from dotsjax.evaluation.report import OVERALL, aggregate_metrics, get_severity_key
from dotsjax.evaluation.scorer import Scored, Scorer
from dotsjax.storage.atomic import write_atomically
from dotsjax.storage.ownership import OutputLayout, make_key_signature
from dotsjax.storage.paths import PathLike, as_path, make_directory

FORMAT_VERSION = 1
PROTOCOL = "v1_2"
_OPERATION_KEYS = "tag", "success", "executed", "achieved", "error"  # in the order of `OperationResult`
SCORE_LAYOUT = OutputLayout(
    "score",
    files={
        "score.json": make_key_signature("format_version", "protocol", "judges"),
        "score.html": r"\A<!doctype html>.*Identity is the source, unedited",
    },
)


def score_run(
    run: PathLike,
    analysis_models: AnalysisModels,
    output_dir: PathLike | None = None,
    *,
    page_cases: int = PAGE_CASES,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> dict[str, Any]:
    """The content of `score.json`. The page shows the worst `page_cases`."""
    (cases, unscored), output = read_cases(as_path(run)), as_path(output_dir or run)
    SCORE_LAYOUT.check_ownership(output)
    checker = RecordChecker(as_path(run))
    # Leaving out a lost output would flatter the system, so that is an error, and comes before any work.
    for case in cases:
        checker.check_output(case)
    make_directory(output)
    scorer, results = Scorer(analysis_models), []
    for number, case in enumerate(cases):
        progress(number, len(cases))
        try:
            checker.check_source(case)
            results.append(scorer.score(case))
        except InputError as error:
            unscored.append({"id": case.id, "reason": format_error(error)})
    if not results:
        first = f"; first, {unscored[0]['id']}: {unscored[0]['reason']}" if unscored else ""
        raise InputError(f"{run} has no case that can be scored{first}")
    aligners = {analysis_models.config.aligner or ALIGNERS.get(result.case.language, "none") for result in results}
    report = {
        "format_version": FORMAT_VERSION,
        "protocol": PROTOCOL,
        "run": as_path(os.path.abspath(run)).name,
        "judges": {
            "aligner": ", ".join(sorted(aligners)),
            "recognizer": analysis_models.config.recognizer,
            "speaker_encoder": analysis_models.config.speaker_encoder,
            "emotion_classifier": analysis_models.config.emotion_classifier,
            "quality_predictor": analysis_models.config.quality_predictor,
        },
        "summary": _summary(results),
        "unscored": unscored,
        "cases": list(map(_row, results)),
    }
    write_atomically(output / "score.json", _encoded(json.dumps(report, indent=1, ensure_ascii=False)))
    worst = sorted(results, key=lambda result: (not result.output, get_severity_key(result.system)), reverse=True)
    write_atomically(output / "score.html", map(_encoded, page(report, worst[:page_cases])))
    return report


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _row(scored: Scored) -> dict[str, Any]:
    return {
        "id": scored.case.id,
        "category": scored.case.category,
        "failed": scored.output is None,
        "heard": scored.output.transcript if scored.output else "",
        "operations": [
            dict(zip(_OPERATION_KEYS, operation_result, strict=True))
            for operation_result in scored.system.operation_results
        ],
        "system": aggregate_metrics([scored.system]),
        "identity": aggregate_metrics([scored.identity]) if scored.identity else None,
    }


def _summary(results: list[Scored]) -> dict[str, Any]:
    groups = {OVERALL: results}
    for result in sorted(results, key=lambda own: (own.case.category, own.case.shard)):
        category, shard = result.case.category, result.case.shard
        for name in (category, f"{category}/{shard}") if shard not in ("", "default") else (category,):
            groups.setdefault(name, []).append(result)
    return {
        name: {
            "system": aggregate_metrics([r.system for r in group])
            | {"failed": sum(r.case.output is None for r in group)},
            "identity": aggregate_metrics([r.identity for r in group if r.identity]),
        }
        for name, group in groups.items()
    }
