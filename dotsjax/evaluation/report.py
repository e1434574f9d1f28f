"""Aggregates the cases' sums into the metrics of a run."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dotsjax.evaluation.metrics import CaseMetrics


class MetricSpec(NamedTuple):
    label: str
    scale: float = 100  # rates are given in percent
    needs_optional_model: bool = False


METRIC_SPECS = {
    "component_success": MetricSpec("Operations that succeed, %"),
    "all_success": MetricSpec("Cases in which all succeed, %"),
    "component_executed": MetricSpec("Operations executed, %"),
    "all_executed": MetricSpec("Cases in which all are executed, %"),
    "text_success": MetricSpec("Text success, %"),
    "prosody_success": MetricSpec("Prosody success, %"),
    "pause_success": MetricSpec("Pause direction, %"),
    "emotion_success": MetricSpec("Emotion accuracy, %", needs_optional_model=True),
    "edit_wer": MetricSpec("Edit-region WER/CER, %"),
    "duration_l1": MetricSpec("Duration L1, s", 1),
    "pitch_l1": MetricSpec("Pitch L1, semitones", 1),
    "non_edit_wer": MetricSpec("Non-edit WER/CER, %"),
    "wer": MetricSpec("WER/CER, %"),
    "wdtw_dur": MetricSpec("WDTW-Dur, %"),
    "wdtw_f0": MetricSpec("WDTW-F0, semitones", 1),
    "similarity": MetricSpec("Speaker similarity", 1, needs_optional_model=True),
    "quality": MetricSpec("Predicted quality", 1, needs_optional_model=True),
}
OVERALL = "all"


def aggregate_metrics(cases: Sequence[CaseMetrics]) -> dict[str, Any]:
    """A metric with nothing to measure is None."""

    def sum_part(name: str, part: int) -> float:
        return sum(case.sums[name][part] for case in cases if name in case.sums)

    pooled: dict[str, Any] = {"cases": len(cases)}
    for name, spec in METRIC_SPECS.items():
        pooled[name] = spec.scale * sum_part(name, 0) / sum_part(name, 1) if sum_part(name, 1) else None
    counts = sum_part("f0_skipped", 1), sum_part("wdtw_f0", 1), sum_part("f0_skipped", 0), sum_part("f0_unvoiced", 0)
    return pooled | {"f0_words": dict(zip(("eligible", "valid", "skipped", "unvoiced"), map(int, counts), strict=True))}


def format_table(summary: dict[str, dict[str, Any]]) -> Iterator[list[str]]:
    """Rows of text, the header first, for one category's `system` and `identity`."""
    columns = summary["system"], summary["identity"]
    yield ["", "System", "Identity"]
    yield ["Cases", *(str(column["cases"]) for column in columns)]
    yield ["Failed, and penalised", str(summary["system"]["failed"]), "0"]
    for name, spec in METRIC_SPECS.items():
        if spec.needs_optional_model or columns[0][name] is not None:
            digits = 1 if spec.scale == 100 else 3
            yield [spec.label, *("not measured" if c[name] is None else f"{c[name]:.{digits}f}" for c in columns)]
    yield ["F0 words: eligible/valid/skipped/unvoiced", *("/".join(map(str, c["f0_words"].values())) for c in columns)]


def get_severity_key(case: CaseMetrics) -> tuple[float, ...]:
    """Sorts the worst case last."""

    def get_rate(name: str, default: float = 0) -> float:
        return case.sums[name][0] / case.sums[name][1] if name in case.sums else default

    return 1 - get_rate("component_success", 1), get_rate("wer") + get_rate("wdtw_dur") + get_rate("wdtw_f0") / 8
