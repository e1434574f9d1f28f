"""The files of a `pairs` output directory: each row's audio and record, and the merged manifests."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from dotsjax.audio.output import encode_audio
from dotsjax.audio.waveform import Recording
from dotsjax.constants import PAIRS_FILE
from dotsjax.pairs.generator import GeneratedPair, UtterancePlan
from dotsjax.pairs.utterances import Utterance
from dotsjax.storage.atomic import write_atomically
from dotsjax.storage.checksums import compute_content_checksum
from dotsjax.storage.json_files import encode_json_line
from dotsjax.storage.ownership import OutputLayout, make_key_signature
from dotsjax.storage.paths import make_directory
from dotsjax.storage.records import get_pair_record_path

METADATA_FILE = "pairs.json"
_PCM_16_SCALE = 32_768
_SOURCE_SIGNATURE = r'"source_audio": "audio/[\w-]*[0-9a-f]{12}/'
PAIRS_LAYOUT = OutputLayout(
    "pairs",
    markers={METADATA_FILE: make_key_signature("format_version", "families", "variants", "aligner")},
    files={
        PAIRS_FILE: _SOURCE_SIGNATURE,
        "edits.jsonl": _SOURCE_SIGNATURE,
        "rejected.jsonl": make_key_signature("id", "line", "family", "cause"),
    },
)


def write_pairs(
    directory: epath.Path, plan: UtterancePlan, pairs: Sequence[GeneratedPair], input_digests: Sequence[str | None]
) -> None:
    """The record is written last, and marks the row as complete."""
    utterance, original_paths = plan.utterance, dict[int, str]()
    rows: list[dict[str, Any]] = []
    checksums: dict[str, str] = {}

    def write_recording(name: str, recording: Recording, original: Recording) -> str:
        path, content = f"audio/{utterance.key}/{name}.wav", _encode_losslessly(recording, original)
        make_directory((directory / path).parent)
        write_atomically(directory / path, content)
        checksums[path] = compute_content_checksum(content)
        return path

    for pair in pairs:
        base = pair.candidate.base
        if id(base) not in original_paths:
            name = "original" if base is plan.speech else f"{pair.candidate.name}-original"
            original_paths[id(base)] = write_recording(name, base.recording, base.recording)
        changed = base.recording._replace(samples=pair.rendered.samples)
        changed_path = write_recording(pair.candidate.name, changed, base.recording)
        rows += _build_pair_rows(utterance, pair, original_paths[id(base)], changed_path)
    failures = [(None, plan.rejection), *((candidate.family, candidate.rejection) for candidate in plan.candidates)]
    rejected = [
        {"family": family, "cause": error.args[0], "message": error.args[1]} for family, error in failures if error
    ]
    record = {"pairs": rows, "rejected": rejected, "audio": input_digests, "checksums": checksums}
    write_atomically(get_pair_record_path(directory, utterance.key), encode_json_line(record))


def merge_records(
    directory: epath.Path, iterate_records: Callable[[], Iterator[tuple[Utterance, Any]]]
) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """Write the manifests. Returns the number of pairs by family, and of rejections by cause."""
    pair_counts, rejection_counts = collections.Counter[str](), collections.Counter[str]()

    def encode_rejections() -> Iterator[bytes]:
        for utterance, record in iterate_records():
            pair_counts.update(pair["family"] for pair in record["pairs"])
            for rejection in record["rejected"]:
                rejection_counts[rejection["cause"]] += 1
                yield encode_json_line({"id": utterance.id, "line": utterance.row.line} | rejection)

    def encode_pairs(*keys: str) -> Iterator[bytes]:
        for utterance, record in iterate_records():
            for row in (pair | _describe_split(utterance, pair) for pair in record["pairs"]):
                yield encode_json_line({key: row[key] for key in keys or row})

    write_atomically(directory / "rejected.jsonl", encode_rejections())
    write_atomically(directory / "edits.jsonl", encode_pairs("id", "source_audio", "instruction"))
    write_atomically(directory / PAIRS_FILE, encode_pairs())
    return pair_counts, rejection_counts


def _encode_losslessly(recording: Recording, original: Recording) -> bytes:
    """In 16 bits if that holds the original exactly, and else as floats."""
    scaled, samples, subtype = original.samples * _PCM_16_SCALE, recording.samples, "FLOAT"
    if np.array_equal(scaled, scaled.round().clip(-_PCM_16_SCALE, _PCM_16_SCALE - 1)):
        samples, subtype = (
            (samples * _PCM_16_SCALE).round().clip(-_PCM_16_SCALE, _PCM_16_SCALE - 1).astype(np.int16),
            "PCM_16",
        )
    return encode_audio(samples, recording.sample_rate, "WAV", subtype)


def _describe_split(utterance: Utterance, pair: dict[str, Any]) -> dict[str, Any]:
    """The columns by which `prepare` gives the pair the split of the recordings that it is made from."""
    assert utterance.split_key
    donors = [row for row in utterance.with_donors if row.id in pair["provenance"]["donors"]]
    donors += utterance.emotion_variants if pair["family"] == "emotion" else []
    donor_keys = dict.fromkeys(row.split_key for row in donors if row.split_key != utterance.split_key)
    columns = {
        "split": utterance.split_key.split,
        "donor_groups": [{"group": key.group, "split": key.split} for key in donor_keys if key],
    }
    return {"group": utterance.split_key.group} | {name: value for name, value in columns.items() if value}


def _build_pair_rows(
    utterance: Utterance, pair: GeneratedPair, original: str, changed: str
) -> Iterator[dict[str, Any]]:
    candidate = pair.candidate
    donors = [operation.donor.name for operation in candidate.operations if operation.donor]
    directions = ("original_to_changed", original, changed), ("changed_to_original", changed, original)
    for instruction, (direction, source, target) in zip(pair.instructions, directions, strict=True):
        if instruction:
            yield {
                "id": f"{utterance.key}-{candidate.name}{'' if source == original else '-back'}",
                "source_audio": source,
                "target_audio": target,
                "instruction": instruction,
                "family": candidate.family,
                "language": utterance.language,
                "provenance": {"id": utterance.id, "audio": utterance.row.text("audio"), "donors": donors}
                | {"direction": direction},
                "checks": pair.checks,
            }
