"""The cases of a directory that `dotsjax batch` or `dotsjax pairs` wrote."""

import html
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from etils import epath

from dotsjax.constants import BENCH_CASES, PAIRS_FILE
from dotsjax.errors import InputError, format_error
from dotsjax.jobs.manifest import resolve
from dotsjax.storage.json_files import read_json_object
from dotsjax.text.instruction import Instruction
from dotsjax.text.words import infer_script_language, split_normalized_words

SPEECH = "speech"
_LANGUAGE_TAG = re.compile(r"\s*\[([A-Z]{2})\]")


@dataclass(frozen=True)
class Case:
    id: str
    instruction: Instruction  # for speech, its text with no tags
    category: str
    language: str
    source: str | None  # for speech, its prompt if it has one
    output: str | None  # None if generation failed
    error: str | None = None
    source_words: Any = None  # timestamps that came with the source
    shard: str = ""


def read_cases(run: epath.Path) -> tuple[list[Case], list[dict[str, Any]]]:
    """The cases, and the rows that make none, with the reason."""
    if (run / "job.json").exists() and (run / "results.jsonl").exists():
        manifest, rows = (read_json_object(run / "job.json") or {}).get("manifest"), _lines(run / "results.jsonl")
    elif (run / PAIRS_FILE).exists():  # the pair maker, as a system
        manifest, rows = run / PAIRS_FILE, (row | {"audio": row["target_audio"]} for row in _lines(run / PAIRS_FILE))
    else:
        raise InputError(f"{run} is not a finished output directory of `dotsjax batch` or `dotsjax pairs`")
    is_dotebench = (run / BENCH_CASES).exists() and (run / "generation.jsonl").exists()
    bench = {row["id"]: row for row in _lines(run / BENCH_CASES)} if is_dotebench else {}
    no_bench_fields = {
        "category": None,
        "shard": "",
        "source_words": None,
    }  # a manifest's metadata may have these names
    cases, unscored = [], []
    for row in rows:
        try:
            cases.append(_case(row | bench.get(row["id"], no_bench_fields), manifest, run))
        except InputError as error:
            unscored.append({"id": row["id"], "reason": row.get("error") or format_error(error)})
    return cases, unscored


def _case(row: dict[str, Any], manifest: Any, run: epath.Path) -> Case:
    is_edit = "instruction" in row
    text, source = row.get("instruction" if is_edit else "text"), row.get("source_audio" if is_edit else "prompt_audio")
    if not isinstance(text, str) or not isinstance(source, str if is_edit else str | None) or row["id"] is None:
        raise InputError("the row is not a request")
    # A speech text may open with its language's tag, which is not spoken.
    tagged = _LANGUAGE_TAG.match(row.get("target_text") or text)
    instruction = Instruction.parse(text if is_edit else html.escape(text[tagged.end() if tagged else 0 :]))
    if not split_normalized_words(instruction.target_text) or not split_normalized_words(instruction.source_text):
        raise InputError("a transcript has no words")
    language = str(row.get("language") or (tagged[1] if tagged else "")).lower()
    return Case(
        str(row["id"]),
        instruction,
        row.get("category") or (instruction.family if is_edit else SPEECH),
        language if len(language) == 2 else infer_script_language(instruction.target_text),
        source and resolve(manifest, source),
        row["audio"] and os.fspath(run / row["audio"]),
        row.get("error"),
        row.get("source_words"),
        row.get("shard", ""),
    )


def _lines(path: epath.Path) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            yield from [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: not valid JSON") from error
