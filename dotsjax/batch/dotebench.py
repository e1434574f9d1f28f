"""doteBench's manifests as batch rows, and the files that its evaluator reads from a run."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from dotsjax.batch.output_directory import BATCH_LAYOUT
from dotsjax.constants import BENCH_CASES
from dotsjax.errors import InputError, format_error
from dotsjax.jobs.manifest import Row
from dotsjax.storage.atomic import write_atomically
from dotsjax.storage.checksums import compute_sha256
from dotsjax.storage.json_files import encode_json_line
from dotsjax.storage.ownership import OutputLayout, make_key_signature
from dotsjax.storage.paths import PathLike, as_path, resolve_path
from dotsjax.text.instruction import Instruction
from dotsjax.text.transcripts import source_transcript

_MANIFEST = "manifest.json"
_RELEASE_ORDER = (
    *("text/easy", "text/hard", "emotion/neutral", "emotion/intense"),
    *("prosody/default", "pause/default", "compositional/default"),
)
_LATEST_VERSION = "v1_1"
LAYOUT = OutputLayout(
    "batch",
    markers=BATCH_LAYOUT.markers,
    files={
        "run.json": make_key_signature("dataset_version", "dataset", "case_ids"),
        "generation.jsonl": make_key_signature("id", "status", "audio_path", "audio_sha256"),
        BENCH_CASES: make_key_signature("id", "category", "shard", "source_words"),
    },
)


def is_dotebench(path: PathLike) -> bool:
    """A directory is a data root. JSON Lines may be named .json too, but have no key "cases"."""
    if (source := as_path(path)).is_dir():
        return True
    if source.suffix.lower() != ".json" or not source.exists():
        return False
    with source.open("rb") as file:
        return bool(re.search(rb'"(cases|audio_assets)"\s*:', file.read(1 << 16)))  # type: ignore[call-overload]


class DoteBenchManifest:
    """One shard's manifest, or all those under a data root. It has the interface of a `ManifestFile`."""

    def __init__(self, path: PathLike, audio_root: PathLike | None = None, version: str | None = None) -> None:
        source = as_path(resolve_path(path))
        self._shards: list[dict[str, Any]] = []
        self._cases: list[dict[str, Any]] = []
        manifests = [source / name / _MANIFEST for name in _RELEASE_ORDER] if source.is_dir() else [source]
        for manifest in (candidate for candidate in manifests if candidate.exists()):
            self._read_shard(manifest)
        if not self._cases:
            raise InputError(f"{path} holds no doteBench case; a data root has <category>/<shard>/{_MANIFEST}")
        ancestors = [source, *source.parents][:5]
        first_path = self._cases[0]["path"]
        roots = (
            [as_path(resolve_path(audio_root))]
            if audio_root
            else [candidate for candidate in ancestors if (candidate / first_path).exists()]
        )
        if not roots:
            raise InputError(
                f"cannot find {first_path} near {path}; name the directory that holds it with --audio-root"
            )
        release = next((file for candidate in ancestors if (file := candidate / "release/shards.json").exists()), None)
        self._version = version or (json.loads(release.read_bytes())["version"] if release else _LATEST_VERSION)
        # These would be scored as the model's failures.
        mismatched_paths = [
            c["path"] for c in self._cases if compute_sha256(os.fspath(roots[0] / c["path"])) != c["sha256"]
        ]
        if mismatched_paths:
            raise InputError(
                f"{len(mismatched_paths)} sources in {roots[0]} are missing or have another sha256; "
                f"first, {mismatched_paths[0]}"
            )
        self._rows = [
            self._build_row(line_number, case, roots[0]) for line_number, case in enumerate(self._cases, start=1)
        ]

    def _read_shard(self, manifest: epath.Path) -> None:
        try:
            shard = json.loads(content := manifest.read_bytes())
            for case in shard["cases"]:
                words = (case.get("annotations") or {}).get("source_alignment", {}).get("segments")
                case_fields = {"id": case["id"], "language": case["language"], "xml": case["instruction_xml"]}
                audio = {key: case["source_audio"][key] for key in ("path", "sha256")}
                self._cases.append(
                    case_fields | audio | {key: shard[key] for key in ("category", "shard")} | {"source_words": words}
                )
            counts = {"case_count": len(shard["cases"]), "manifest_sha256": hashlib.sha256(content).hexdigest()}
            self._shards.append({"category": shard["category"], "shard": shard["shard"]} | counts)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{manifest} is not a doteBench manifest: {format_error(error)}") from error

    def _build_row(self, line_number: int, case: dict[str, Any], root: epath.Path) -> Row:
        fields = {"id": case["id"], "source_audio": os.fspath(root / case["path"]), "instruction": case["xml"]}
        try:
            instruction, tag = Instruction.parse(str(case["xml"])), f"[{str(case['language']).upper()}]"
        except InputError as error:
            return Row(line_number, fields, str(error))
        # Unlike the model's own renderer, the benchmark's leaves no space where an insertion stood.
        source = source_transcript(instruction.runs, mark_insertions=False).strip()
        fields["instruction"] = instruction.model_text.strip()
        fields |= {"source_text": tag + source, "target_text": tag + instruction.target_text}
        return Row(line_number, fields)

    def rows(self) -> Iterator[Row]:
        return iter(self._rows)

    def resolve(self, path: str) -> str:
        return path

    def digest(self) -> str:
        return hashlib.sha256(encode_json_line(self._shards)).hexdigest()

    def write_outputs(self, directory: epath.Path) -> None:
        """From the directory's finished `results.jsonl`."""
        lines = []
        for row in map(json.loads, (directory / "results.jsonl").read_bytes().splitlines()):
            audio, status = row["audio"], "ok" if row["audio"] else "candidate_error"
            digest = audio and compute_sha256(os.fspath(directory / audio))
            lines.append(
                {"id": row["id"], "status": status, "audio_path": audio, "audio_sha256": digest, "error": row["error"]}
            )
        failed = sum(line["audio_path"] is None for line in lines)
        run = {
            "dataset_version": self._version,
            "dataset": self._shards,
            "case_ids": [case["id"] for case in self._cases],
            "generation_status": "complete",
            "generation": {"candidate": "dotsjax", "compiler": "one_take", "options": {}},
            "generation_summary": {"attempted": len(lines), "generated": len(lines) - failed, "failed": failed},
        }
        scoring_rows = (
            {key: case[key] for key in ("id", "category", "shard", "language", "source_words")} for case in self._cases
        )
        write_atomically(directory / BENCH_CASES, map(encode_json_line, scoring_rows))
        write_atomically(directory / "generation.jsonl", map(encode_json_line, lines))
        write_atomically(directory / "run.json", encode_json_line(run))
