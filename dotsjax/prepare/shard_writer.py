"""Encodes the rows of one shard and writes its data files."""

import collections
import hashlib
import itertools
import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dotsjax.audio import filterbank
from dotsjax.audio.excerpts import read_excerpt, read_segment
from dotsjax.audio.noise import loop_noise, with_noise
from dotsjax.audio.prepare import SOURCE_ZERO_CROSSINGS, ZERO_CROSSINGS, prepare_source
from dotsjax.audio.resample import resample
from dotsjax.audio.waveform import TooLongError, Waveform
from dotsjax.checkpoint.base import Checkpoint
from dotsjax.codec.encoder import AudioEncoder, EncodedAudio, Features
from dotsjax.data import records
from dotsjax.data.importers.base import DeferredRow, RawExample
from dotsjax.data.records import ExampleTexts, ShardFiles
from dotsjax.errors import InputError, format_error, report_write_errors
from dotsjax.prepare.config import PrepareConfig
from dotsjax.prepare.shard_status import InputChecker
from dotsjax.prepare.splits import SplitAssigner, make_keyed_rng
from dotsjax.storage.atomic import copy_atomically, write_atomically
from dotsjax.storage.checksums import compute_file_checksum
from dotsjax.text.instruction import Instruction
from dotsjax.text.reverse import reverse

FILTERED, MIXED_SPLIT = "filtered", "mixed_split"  # the causes of skipping a row that is valid
_ROW_BATCH_SIZE = 32


class _LoadedRow(NamedTuple):
    """A row's recordings by their digests, for each side the clean one first; or why it was skipped."""

    location: str
    raw_example: RawExample | None
    sides: Sequence[Sequence[tuple[bytes, Waveform]]] = ()
    cause: str = ""
    message: str = ""
    split: str = ""


class ShardWriter:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: PrepareConfig,
        noise_files: Sequence[str],
        splits: SplitAssigner,
        stop_event: threading.Event,
    ) -> None:
        self._splits, self._input_checker = splits, InputChecker()
        self._model_config, self._tokenizer = checkpoint.config, checkpoint.tokenizer
        self._config, self._noise_files, self._stop_event = config, noise_files, stop_event
        self._executor = ThreadPoolExecutor(min(16, os.cpu_count() or 1))

    def write_shard(
        self,
        deferred_rows: Iterator[DeferredRow],
        files: ShardFiles,
        encoder: AudioEncoder,
        on_batch: Callable[[int, float], None],
    ) -> dict[str, Any]:
        """Returns the shard's summary. `on_batch` gets the row count and the encoded seconds of each batch."""
        examples: list[dict[str, Any]] = []
        record_indices: dict[bytes, int] = {}  # a recording is stored once, however many of the shard's examples use it
        audio_checksums: list[list[str | None]] = []
        skipped, row_count = [], 0
        with tempfile.TemporaryDirectory(prefix="dotsjax-") as scratch:
            writer = records.open_writer(local_path := Path(scratch, "records"))
            for batch in self._load_batches(deferred_rows):
                recordings = (recording for loaded in batch for side in loaded.sides for recording in side)
                new_recordings = {digest: samples for digest, samples in recordings if digest not in record_indices}
                for digest, encoded in zip(
                    new_recordings, self._encode_recordings(new_recordings, encoder), strict=True
                ):
                    record_indices[digest] = len(record_indices)
                    with report_write_errors(local_path, RuntimeError):
                        writer.write(records.record_bytes(encoded))
                for loaded in batch:
                    if loaded.cause:
                        skipped.append({"row": loaded.location, "cause": loaded.cause, "message": loaded.message})
                    else:
                        examples += self._build_examples(loaded, record_indices)
                row_count += len(batch)
                audio_checksums += self._executor.map(
                    self._input_checker.compute_checksums, [row.raw_example for row in batch]
                )
                on_batch(len(batch), sum(map(len, new_recordings.values())) / self._model_config.vae.sample_rate)
            with report_write_errors(local_path, RuntimeError):
                writer.close()
            copy_atomically(local_path, files.records)
        write_atomically(files.index, index := records.index_bytes(examples))
        return {
            "rows": row_count,
            "examples": collections.Counter(f"{example['split']}/{example['family']}" for example in examples),
            "patches": sum(example["target_patches"] for example in examples),
            "longest": max((max(e["source_patches"], e["target_patches"]) for e in examples), default=0),
            "digest": hashlib.sha256(index + b"".join(record_indices)).hexdigest()[:16],
            "skipped": skipped,
            "audio": audio_checksums,
            "checksums": list(map(compute_file_checksum, files.get_data_files())),
            "bytes": [file.stat().length for file in files.get_data_files()],
        }

    def _load_batches(self, deferred_rows: Iterator[DeferredRow]) -> Iterator[list[_LoadedRow]]:
        """The next batch is read while this one is encoded."""
        loading = self._executor.map(self._load_row, itertools.islice(deferred_rows, _ROW_BATCH_SIZE))
        while batch := list(loading):
            if self._stop_event.is_set():
                raise CancelledError
            loading = self._executor.map(self._load_row, itertools.islice(deferred_rows, _ROW_BATCH_SIZE))
            yield batch

    def _load_row(self, deferred_row: DeferredRow) -> _LoadedRow:
        (location, parse_row), raw_example = deferred_row, None
        try:
            raw_example = parse_row()
            if reason := self._get_filter_reason(raw_example.scores):
                return _LoadedRow(location, raw_example, cause=FILTERED, message=reason)
            if (split := self._splits.choose_split(raw_example)) is None:
                return _LoadedRow(
                    location, raw_example, cause=MIXED_SPLIT, message="it has both held-out and training audio"
                )
            audio_format = self._model_config.vae.sample_rate, self._model_config.patch_samples
            zero_crossings = SOURCE_ZERO_CROSSINGS if raw_example.texts.instruction else ZERO_CROSSINGS
            recordings = [read_segment(audio, raw_example.segment) for audio in raw_example.recordings]
            clean = [_with_digest(prepare_source(recording, *audio_format, zero_crossings)) for recording in recordings]
        except InputError as error:
            cause = "over_long" if isinstance(error, TooLongError) else "bad_audio" if raw_example else "bad_row"
            return _LoadedRow(location, raw_example, cause=cause, message=format_error(error))
        versions = [clean, *(self._add_noise(clean) if raw_example.texts.instruction and self._noise_files else ())]
        return _LoadedRow(location, raw_example, list(zip(*versions, strict=True)), split=split)

    def _get_filter_reason(self, scores: Mapping[str, float]) -> str | None:
        """A row that lacks a score is kept."""
        for bounds, sign, word in ((self._config.at_least, 1, "under"), (self._config.at_most, -1, "over")):
            for name, bound in bounds.items():
                if sign * scores.get(name, bound) < sign * bound:
                    return f"{name} is {scores[name]:g}, {word} {bound:g}"
        return None

    def _add_noise(self, pair: Sequence[tuple[bytes, Waveform]]) -> Iterator[list[tuple[bytes, Waveform]]]:
        # Both directions of a pair draw the same, and so share their records.
        rng, rate = self._make_rng(*sorted(digest for digest, _ in pair)), self._model_config.vae.sample_rate
        speech = [samples for _, samples in pair]
        length, order = (
            max(map(len, speech)),
            rng.choice(len(self._noise_files), min(len(self._noise_files), 16), False),
        )
        for index in np.resize(order, self._config.noise_variants).tolist():
            excerpt = read_excerpt(self._noise_files[index], length / rate, rng.random())
            noise = loop_noise(resample(*excerpt, rate, ZERO_CROSSINGS), length, rate, rng.random())
            yield [_with_digest(mix) for mix in with_noise(speech, noise, rng.uniform(*self._config.snr))]

    def _encode_recordings(self, recordings: Mapping[bytes, Waveform], encoder: AudioEncoder) -> list[EncodedAudio]:
        if not self._model_config.speaker_encoder:
            return [EncodedAudio(posterior) for posterior in encoder.encode_posteriors(list(recordings.values()))]
        features = self._executor.map(self._compute_speaker_features, recordings.items())
        posteriors = encoder.encode_posteriors(list(recordings.values()))
        return list(map(EncodedAudio, posteriors, encoder.encode_speakers(list(features))))

    def _compute_speaker_features(self, recording: tuple[bytes, Waveform]) -> Features:
        """As the reference trains: normalized over the whole recording, then cropped at random."""
        (digest, samples), rate = recording, self._model_config.vae.sample_rate
        features = filterbank.filterbank(resample(samples, rate, filterbank.SAMPLE_RATE, ZERO_CROSSINGS))
        crop = math.ceil(self._model_config.xvec_max_audio_seconds * filterbank.SAMPLE_RATE / filterbank.HOP)
        if not 0 < crop < len(features):
            return features
        return features[self._make_rng(digest).integers(len(features) - crop + 1) :][:crop]

    def _build_examples(self, loaded: _LoadedRow, record_indices: Mapping[bytes, int]) -> Iterator[dict[str, Any]]:
        raw_example, sides = loaded.raw_example, loaded.sides
        assert raw_example is not None
        directions = [(raw_example.id, raw_example.texts, sides if len(sides) == 2 else [(), *sides])]
        if raw_example.needs_reverse and (
            reversed_instruction := reverse(Instruction.parse(raw_example.texts.instruction))
        ):
            texts = ExampleTexts(
                reversed_instruction.model_text, raw_example.texts.target_text, raw_example.texts.source_text
            )
            directions.append((f"{raw_example.id} reversed", texts, sides[::-1]))
        for name, texts, ordered_sides in directions:
            example: dict[str, Any] = {"id": name, "family": raw_example.family, "split": loaded.split}
            example |= zip(records.TEXT_COLUMNS, texts, strict=True)
            for role, side in zip(("source", "target"), ordered_sides, strict=True):
                example[f"{role}_patches"] = len(side[0][1]) // self._model_config.patch_samples if side else 0
                example[f"{role}_records"] = [record_indices[digest] for digest, _ in side]
            yield example | {"text_tokens": len(texts.prefix(self._tokenizer))}

    def _make_rng(self, *keys: bytes) -> np.random.Generator:
        return make_keyed_rng(self._config.seed, *keys)


def _with_digest(samples: Waveform) -> tuple[bytes, Waveform]:
    return hashlib.sha256(samples.data).digest(), samples
