"""The report of `score` as one HTML page."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from dotsjax.evaluation.cards import Side, card, heading
from dotsjax.evaluation.metrics import OperationResult
from dotsjax.evaluation.report import METRIC_SPECS, OVERALL, format_table
from dotsjax.evaluation.scorer import Scored, read_output_audio
from dotsjax.evaluation.spectrogram import HIGHEST_HZ, LOWEST_HZ

_UNITS = {"pitch": "{:+.1f} semitones", "rate": "×{:.2f}", "pause": "{:+.2f} s", "emo": "{}"}


def page(report: dict[str, Any], shown: Sequence[Scored]) -> Iterator[str]:
    yield heading(report["run"]) + _table(report["summary"][OVERALL])
    for category, summary in report["summary"].items():
        if category != OVERALL:
            yield f"<details><summary>{escape(category)}</summary>{_table(summary)}</details>"
    analysis_models = "; ".join(
        f"{role.replace('_', ' ')}: {name or 'none'}" for role, name in report["judges"].items()
    )
    yield f"<p><small>Identity is the source, unedited. Analysis models: {escape(analysis_models)}.</small></p>"
    for row in report["unscored"]:
        yield f"<p><span class=bad>not scored</span> {escape(str(row['id']))}: {escape(row['reason'])}</p>"
    yield f"<h2>{len(shown)} of {len(report['cases'])} cases, worst first</h2>"
    yield f"<small>{LOWEST_HZ} to {HIGHEST_HZ} Hz on a log scale, with pitch in orange.</small>"
    yield from map(scored_card, shown)


def _table(summary: dict[str, Any]) -> str:
    header, *rows = ([escape(cell) for cell in row] for row in format_table(summary))
    return f"<table><tr><th>{'<th>'.join(header)}{''.join('<tr><td>' + '<td>'.join(row) for row in rows)}</table>"


def scored_card(scored: Scored) -> str:
    case, sums = scored.case, scored.system.sums
    figures = (
        f"{METRIC_SPECS[name].label}: {METRIC_SPECS[name].scale * sums[name][0] / sums[name][1]:.2f}"
        for name in ("wer", "wdtw_dur", "wdtw_f0", "similarity", "quality")
        if name in sums
    )
    both = ("Source", case.source, scored.source), ("Output", case.output, scored.output)
    sides = [
        Side(name, read_output_audio(path), f", heard as: {analysis.transcript}", analysis.pitch)
        for name, path, analysis in both
        if path and analysis
    ]
    note = f"{''.join(map(_format_operation, scored.system.operation_results))} <small>{' · '.join(figures)}</small>"
    return card(case.id, case.category, case.instruction, note, sides, None if scored.output else case.error or "")


def _format_operation(operation_result: OperationResult) -> str:
    kind, word = {True: ("ok", "succeeded"), False: ("bad", "missed"), None: ("unknown", "not measured")}[
        operation_result.success
    ]
    detail = (
        ""
        if operation_result.achieved is None
        else ": " + _UNITS[operation_result.tag].format(operation_result.achieved)
    )
    return f"<span class={kind}>{operation_result.tag} {word}{escape(detail)}</span>"
