"""Combines the shards' summaries into that of the dataset."""

import collections
import hashlib
from collections.abc import Sequence
from typing import Any

from dotsjax.prepare.shard_status import Summary
from dotsjax.prepare.shard_writer import FILTERED, MIXED_SPLIT


def combine_summaries(summaries: Sequence[Summary], patch_seconds: float) -> dict[str, Any]:
    example_counts: collections.Counter[str] = collections.Counter()
    for summary in summaries:
        example_counts.update(summary["examples"])
    return {
        "examples": dict(sorted(example_counts.items())),
        "target_hours": sum(summary["patches"] for summary in summaries) * patch_seconds / 3600,
        "longest": max(summary["longest"] for summary in summaries),
        "skipped": collections.Counter(row["cause"] for summary in summaries for row in summary["skipped"]),
        "digest": hashlib.sha256("".join(summary["digest"] for summary in summaries).encode()).hexdigest(),
        "shards": [summary["examples"] for summary in summaries],
        "shard_bytes": [summary.get("bytes") for summary in summaries],
    }


def is_mostly_invalid(summaries: Sequence[Summary]) -> bool:
    return 2 * len(_list_invalid_rows(summaries)) > sum(summary["rows"] for summary in summaries)


def get_input_error(path: str, summaries: Sequence[Summary]) -> str | None:
    """Why the input with these shards is refused, if it is."""
    if is_mostly_invalid(summaries):
        row_count, rows = sum(summary["rows"] for summary in summaries), _list_invalid_rows(summaries)
        return f"{len(rows)} of the {row_count} rows of {path} are bad; first, {rows[0]['row']}: {rows[0]['message']}"
    return None if any(summary["examples"] for summary in summaries) else f"the filters leave no row of {path}"


def _list_invalid_rows(summaries: Sequence[Summary]) -> list[dict[str, str]]:
    return [row for summary in summaries for row in summary["skipped"] if row["cause"] not in (FILTERED, MIXED_SPLIT)]
