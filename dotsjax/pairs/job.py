"""The `pairs` job. An item is an utterance, and its output is the pairs that were generated from it."""

import collections
import functools
import hashlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from dotsjax.analysis.models import AnalysisModels
from dotsjax.constants import PAIR_FAMILIES
from dotsjax.errors import InputError
from dotsjax.jobs.runner import Job, JobStats, ProgressCallback, ProgressTracker, run_job
from dotsjax.pairs.generator import GeneratedPair, PairGenerator, UtterancePlan
from dotsjax.pairs.output_files import METADATA_FILE, PAIRS_LAYOUT, merge_records, write_pairs
from dotsjax.pairs.utterances import Utterance, read_utterances
from dotsjax.storage.atomic import write_atomically
from dotsjax.storage.checksums import compute_sha256, has_checksum
from dotsjax.storage.json_files import encode_json_line, read_record, write_or_check_metadata
from dotsjax.storage.paths import PathLike, as_path, make_directory
from dotsjax.storage.records import get_pair_record_path
from dotsjax.threads import map_ahead

if TYPE_CHECKING:
    from dotsjax.inference.model import Model

FORMAT_VERSION = 1
_SYNTHESIS_BATCH_SIZE = 64
_MAX_VARIANT_COUNT = 100
type _Output = tuple[UtterancePlan, list[GeneratedPair]]


class PairJob(Job[Utterance, _Output]):
    partition = "contiguous"  # adjacent rows are each other's splice sources, and share their alignments
    io_thread_count = 16

    def __init__(
        self,
        manifest: PathLike,
        output_directory: PathLike,
        analysis_models: AnalysisModels,
        *,
        families: Sequence[str] = (),
        variants: int = 1,
        seed: int = 0,
        host_index: int = 0,
        host_count: int = 1,
    ) -> None:
        """Checks the manifest and the directory, and writes nothing."""
        if not 1 <= variants <= _MAX_VARIANT_COUNT:
            raise InputError(f"variants must be from 1 to {_MAX_VARIANT_COUNT}, not {variants}")
        self._utterances, self.output_directory = read_utterances(manifest), as_path(output_directory)
        if "emotion" in families and not any(utterance.emotion_variants for utterance in self._utterances):
            raise InputError(f"emotion pairs need rows of one speaker and text with two emotions; {manifest} has none")
        families = [family for family in PAIR_FAMILIES if family in (families or PAIR_FAMILIES)]
        self.item_count, self._host_index, self._host_count = len(self._utterances), host_index, host_count
        self._generator = PairGenerator(analysis_models, families, variants, seed)
        self._hash_file = functools.lru_cache(1024)(compute_sha256)
        self._options = {"format_version": FORMAT_VERSION, "families": families, "variants": variants, "seed": seed}
        self._options |= {"aligner": analysis_models.config.aligner, "recognizer": analysis_models.config.recognizer}
        # Of the whole directory, once it is merged.
        self.pair_counts, self.rejection_counts = collections.Counter[str](), collections.Counter[str]()
        self.check_ownership()

    def run(
        self, model: "Model | None" = None, worker_count: int | None = None, on_progress: ProgressCallback | None = None
    ) -> JobStats:
        """A `model` synthesizes the words of substitutions."""
        self._model, self._worker_count = model, worker_count or os.process_cpu_count() or 1
        self._metadata = self._options | {"model": model and model.checkpoint.get_model_digest()}
        if model:
            self._metadata["model_config"] = model.checkpoint.get_config_digest()
        identity = encode_json_line([self._metadata, self._host_count, *(row.key for row in self._utterances)])
        self.lock_name = hashlib.sha256(identity).hexdigest()[:16]
        return run_job(self, host_index=self._host_index, host_count=self._host_count, on_progress=on_progress)

    def check_ownership(self) -> None:
        PAIRS_LAYOUT.check_ownership(self.output_directory)

    def initialize_output(self) -> None:
        make_directory(records := self.output_directory / "records")
        if not (records.exists() and any(records.iterdir())):  # there is no output yet, so the options may change
            write_atomically(self.output_directory / METADATA_FILE, encode_json_line(self._metadata))
        write_or_check_metadata(self.output_directory / METADATA_FILE, self._metadata, optional_keys=["model_config"])

    def iterate_items(self, indices: range) -> list[Utterance]:
        return [self._utterances[index] for index in indices]

    def is_complete(self, item: Utterance) -> bool:
        """False also if its output is damaged, or a recording that it uses has changed or appeared."""
        if not (record := self._read_record(item)) or record["audio"] != self._hash_inputs(item):
            return False
        if "checksums" in record:
            return all(has_checksum(self.output_directory / path, value) for path, value in record["checksums"].items())
        # The first release recorded no checksums, and read the whole file for a segment.
        paths = {pair[key] for pair in record["pairs"] for key in ("source_audio", "target_audio")}
        has_segment = any(row.segment and row.segment.is_explicit for row in item.with_donors)
        return not has_segment and all((self.output_directory / path).exists() for path in paths)

    def process_items(
        self, items: Iterator[Utterance], progress: ProgressTracker
    ) -> Generator[tuple[Utterance, _Output], None, None]:
        """Threads run the analysis models, and processes do the signal processing."""
        worker_count, first_items = self._worker_count, list(itertools.islice(items, 2))
        render_executor: Executor = (
            ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _initialize_worker)
            if min(worker_count, len(first_items)) > 1
            else ThreadPoolExecutor(1)
        )

        def generate_pairs(plan: UtterancePlan) -> _Output:
            return plan, self._generator.generate_pairs(plan, render_executor)

        with (
            render_executor,
            ThreadPoolExecutor(1 + worker_count // 4) as plan_executor,
            ThreadPoolExecutor(2 * worker_count) as check_executor,
        ):
            utterances = itertools.chain(first_items, items)
            plans = map_ahead(plan_executor, self._generator.plan_utterance, utterances, 2 * worker_count)
            plans = self._synthesize_substitutions(plans, self._model) if self._model else plans
            for plan, pairs in map_ahead(check_executor, generate_pairs, plans, 4 * worker_count):
                yield plan.utterance, (plan, pairs)
                seconds = sum(len(pair.rendered.samples) / pair.candidate.base.recording.sample_rate for pair in pairs)
                progress.add(generated=1, audio_seconds=seconds)

    def write_output(self, item: Utterance, output: _Output) -> None:
        write_pairs(self.output_directory, *output, self._hash_inputs(item))

    def merge_outputs(self, executor: Executor) -> bool:
        def iterate_records() -> Iterator[tuple[Utterance, Any]]:
            return zip(self._utterances, map_ahead(executor, self._read_record, self._utterances), strict=True)

        if has_all_records := all(record for _, record in iterate_records()):
            self.pair_counts, self.rejection_counts = merge_records(self.output_directory, iterate_records)
        return has_all_records

    def _synthesize_substitutions(self, plans: Iterator[UtterancePlan], model: "Model") -> Iterator[UtterancePlan]:
        for batch in itertools.batched(plans, _SYNTHESIS_BATCH_SIZE):
            self._generator.synthesize_substitutions(batch, model)
            yield from batch

    def _read_record(self, utterance: Utterance) -> dict[str, Any] | None:
        return read_record(get_pair_record_path(self.output_directory, utterance.key), ("pairs", "rejected", "audio"))

    def _hash_inputs(self, utterance: Utterance) -> list[str | None]:
        return [self._hash_file(row.audio) for row in utterance.with_donors]


def _initialize_worker() -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    # The parent handles Ctrl-C, and a killed parent must leave no orphaned worker.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
