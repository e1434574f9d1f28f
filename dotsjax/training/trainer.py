"""The training loop."""

import contextlib
import functools
import itertools
import logging
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from dotsjax.data.dataset import PreparedDataset
from dotsjax.data.loader import EXAMPLE_STATUSES, Batch, Loader, LoaderPosition
from dotsjax.data.mixture import PackedLengths
from dotsjax.data.records import SPEECH
from dotsjax.data.utterance_rows import HELD_OUT
from dotsjax.errors import DotsError, InputError, format_error
from dotsjax.runtime.compilation import use_compilation_cache
from dotsjax.runtime.distributed import wait_at_barrier
from dotsjax.runtime.sharding import make_training_mesh
from dotsjax.storage import lock
from dotsjax.storage.paths import PathLike, as_path
from dotsjax.training import synthetic
from dotsjax.training.batch_sharder import BatchSharder
from dotsjax.training.checkpoint_manager import TrainCheckpointManager, TrainProgress
from dotsjax.training.config import TrainConfig
from dotsjax.training.metrics_writer import MetricsWriter
from dotsjax.training.objectives.base import Terms
from dotsjax.training.run_directory import RUN_LAYOUT, RunDirectory
from dotsjax.training.samples import HostWeights, build_sample_requests, generate_samples
from dotsjax.training.signals import collect_signals
from dotsjax.training.train_step import StepInputs, StepMetrics, TrainState, TrainStep, check_row_count
from dotsjax.training.usage import FlopCounter, peak_flops

Metrics = dict[str, Any]
_RECENT_EXAMPLE_COUNT = 256
logger = logging.getLogger(__name__)


class TrainResult(NamedTuple):
    step: int
    signal: int  # that stopped the run early, or 0


def train(
    config: TrainConfig,
    output_directory: PathLike,
    *,
    steps: int | None = None,
    on_progress: Callable[[Metrics], None] = lambda _: None,
) -> TrainResult:
    """Train, or resume, up to step `steps`. The learning rate schedule always follows `config.steps`."""
    mesh = make_training_mesh(jax.devices(), dict(config.mesh))
    check_row_count(config, mesh)
    RUN_LAYOUT.check_ownership(as_path(output_directory))
    use_compilation_cache()
    with contextlib.ExitStack() as stack:
        if config.synthetic:
            config = _with_synthetic_data(config, Path(stack.enter_context(tempfile.TemporaryDirectory()), "synthetic"))
        dataset = PreparedDataset(config.data.sources)
        dataset.check_files()
        if jax.process_index() == 0:
            stack.enter_context(lock.acquire_lock(as_path(output_directory), "train", 0))
        trainer = Trainer(config, dataset, RunDirectory(output_directory, config, dataset), mesh)
        return trainer.run(steps or config.steps, on_progress)


def _with_synthetic_data(config: TrainConfig, directory: Path) -> TrainConfig:
    synthetic.make_synthetic(directory, config.synthetic)
    model = config.model.model_copy(update={"checkpoint": str(directory / synthetic.MODEL)})
    data = config.data.model_copy(update={"sources": (str(directory / synthetic.PREPARED),)})
    return config.model_copy(update={"model": model, "data": data})


class Trainer:
    def __init__(self, config: TrainConfig, dataset: PreparedDataset, directory: RunDirectory, mesh: Mesh) -> None:
        """Validates the run, and writes and compiles nothing."""
        self._config, self._directory, checkpoint = config, directory, directory.initial_checkpoint
        row_size = PackedLengths(*directory.metadata["row"]) if directory.is_resuming else None
        make_loader = functools.partial(
            Loader, dataset, config.data, checkpoint.config, checkpoint.tokenizer, config.seed
        )
        self._loader = make_loader(size=row_size)
        self._held_out_loader = make_loader(split=HELD_OUT, size=self._loader.size)
        self._step = TrainStep(checkpoint.config, config, mesh, self._loader.size, self._loader.max_patch_count)
        if self._loader.families != [SPEECH] and not dataset.has_noise and config.data.enhance + config.data.background:
            message = "the data was prepared without --noise, so data.enhance and data.background do nothing"
            if any(getattr(config.data, key) for key in config.data.model_fields_set & {"enhance", "background"}):
                raise InputError(message)
            logger.info(message)
        self._sample_requests = build_sample_requests(config, checkpoint, dataset)
        self._sharder = BatchSharder(config, mesh)
        self._flop_counter = FlopCounter(
            checkpoint.config, self._step.abstract_state.weights, self._step.abstract_frozen.core
        )

    def run(self, last_step: int, on_progress: Callable[[Metrics], None]) -> TrainResult:
        self._directory.initialize(self._loader.size)
        with contextlib.ExitStack() as stack:
            manager = stack.enter_context(
                contextlib.closing(TrainCheckpointManager(self._directory.path, self._config))
            )
            if (manager.latest_step or 0) >= last_step:
                return TrainResult(manager.latest_step or 0, 0)
            state, progress = self._restore_state(manager)
            writer = MetricsWriter(self._directory.path, progress.step) if jax.process_index() == 0 else None
            if writer:
                stack.callback(writer.close)
            batches = self._sharder.iterate_batches(self._loader, LoaderPosition(*progress.position))
            stack.enter_context(contextlib.closing(batches))
            start = time.perf_counter()
            train_step = self._step.compile(len(self._loader.families))
            logger.info("compiled in %.1f s; %s", time.perf_counter() - start, self._describe_step())
            self._peak_flops, next_batch = peak_flops(jax.devices()), next(batches)
            wait_at_barrier("compiled")
            received_signals = stack.enter_context(collect_signals())
            stack.callback(
                manager.wait_until_finished
            )  # before the handlers are removed, so a signal cannot end a save
            while True:
                start, (batch, progress.position) = time.perf_counter(), next_batch
                progress.step += 1
                learning_rate = self._config.optimizer.rate(progress.step, self._config.steps)
                objective_inputs = self._step.objective.prepare_inputs(batch, state.weights)
                signals = self._sharder.broadcast_to_rows(max(received_signals))
                inputs = StepInputs(batch, objective_inputs, np.float32(learning_rate), signals)
                state, result = train_step(state, self._frozen, inputs)
                next_batch, wait_seconds = _fetch_during_step(batches, result)
                result = jax.device_get(result)
                metrics = self._record_step(progress, result, learning_rate, time.perf_counter() - start, wait_seconds)
                is_last = progress.step >= last_step or result.signal > 0
                if self._is_due(self._config.validate_every, progress.step) and not result.signal:
                    metrics |= self._run_validation(state)
                if writer:
                    writer.write_metrics(metrics)
                    on_progress(metrics)
                self._check_progress(progress)
                if is_last or progress.step % self._config.checkpoint_every == 0:
                    if writer:
                        writer.flush()
                    manager.save(state, progress)
                if self._is_due(self._config.sample_every, progress.step) and not result.signal:
                    self._write_samples(state, progress.step, writer)
                    wait_at_barrier(f"sampled-{progress.step}")
                if is_last:
                    return TrainResult(progress.step, int(result.signal) if progress.step < last_step else 0)

    def _restore_state(self, manager: TrainCheckpointManager) -> tuple[TrainState, TrainProgress]:
        self._frozen = self._step.load_frozen_weights(checkpoint := self._directory.initial_checkpoint)
        if manager.latest_step is None:
            counts = [[0] * len(EXAMPLE_STATUSES) for _ in self._loader.families]
            return self._step.create_initial_state(checkpoint), TrainProgress(
                status_counts=counts, recent_status_counts=counts
            )
        logger.info("resuming after step %d", manager.latest_step)
        return manager.restore(self._step.abstract_state)

    def _describe_step(self) -> str:
        step, size = self._step, self._loader.size
        weight_count = sum(weight.size for weight in step.abstract_state.weights.values())
        return (
            f"{weight_count:,} weights train in {step.precision} with {step.kernel} attention, "
            f"on {step.mesh.size} devices; a row holds {size.tokens} tokens, {size.input_patch_count} input and "
            f"{size.target_patch_count} target patches of {', '.join(self._loader.families)}"
        )

    def _record_step(
        self, progress: TrainProgress, result: StepMetrics, learning_rate: float, seconds: float, wait_seconds: float
    ) -> Metrics:
        progress.skipped_steps += not result.is_applied
        progress.skipped_in_a_row = 0 if result.is_applied else progress.skipped_in_a_row + 1
        progress.status_counts = np.add(progress.status_counts, result.example_status_counts, dtype=np.int64).tolist()
        # Older counts decay, so that a source which fails late in a run is noticed at once.
        recent = np.array(progress.recent_status_counts)
        recent = recent * _RECENT_EXAMPLE_COUNT // recent.sum(axis=1, keepdims=True).clip(_RECENT_EXAMPLE_COUNT)
        progress.recent_status_counts = (recent + result.example_status_counts).tolist()
        used_count, *skipped_counts = np.sum(progress.status_counts, axis=0).tolist()
        audio_hours = result.token_counts.inputs[2] * self._step.model.patch_seconds / 3600
        return {
            "step": progress.step,
            **self._name_terms(result.terms),
            "gradient_norm": float(result.gradient_norm),
            "learning_rate": learning_rate,
            "seconds": seconds,
            "audio_hours_per_second": float(audio_hours / seconds),
            "mfu": self._flop_counter.flops(result.token_counts) / seconds / self._peak_flops,
            "input_wait_seconds": wait_seconds,
            "padding": self._flop_counter.padding(result.token_counts, self._config.rows, self._loader.size),
            "examples": used_count,
            "examples_checksum": int(result.checksum),
            **{f"skipped_{cause}": count for cause, count in zip(EXAMPLE_STATUSES[1:], skipped_counts, strict=True)},
            "skipped_steps": progress.skipped_steps,
        }

    def _name_terms(self, terms: Terms, prefix: str = "") -> Metrics:
        loss_names = self._step.objective.loss_weights
        metrics = {"loss": self._step.combine_losses(terms)} | {f"{name}_loss": terms[name] for name in loss_names}
        metrics |= {name: value for name, value in terms.items() if name not in loss_names}
        return {prefix + name: float(value) for name, value in metrics.items()}

    def _check_progress(self, progress: TrainProgress) -> None:
        self._loader.check(np.array(progress.recent_status_counts))
        if progress.skipped_in_a_row >= self._config.max_skipped_in_a_row:
            raise DotsError(
                f"the batch was empty, or its loss or gradient not finite, in {progress.skipped_in_a_row} steps in a "
                f"row, up to step {progress.step}; try a lower optimizer.learning_rate, or an earlier checkpoint"
            )

    def _is_due(self, interval: int, step: int) -> bool:
        return interval > 0 and (step == self._config.steps or step % interval == 0)

    def _run_validation(self, state: TrainState) -> Metrics:
        if not self._validation_batches:
            return {}
        all_inputs = (self._step.objective.prepare_inputs(batch, state.weights) for batch in self._validation_batches)
        results = jax.device_get([self._evaluate(state.weights, self._frozen, inputs) for inputs in all_inputs])
        sums, denominators = jax.tree.map(lambda *values: np.sum(values, dtype=np.float64), *results)
        return self._name_terms({name: sums[name] / denominators[name].clip(1) for name in sums}, "validation_")

    @functools.cached_property
    def _evaluate(self) -> jax.stages.Compiled:
        step = self._step
        arguments = step.abstract_state.weights, step.abstract_frozen, step.objective.get_input_shapes()
        compiled = step.evaluate.lower(*arguments).compile()
        wait_at_barrier("validation")
        return compiled

    @functools.cached_property
    def _validation_batches(self) -> list[Batch]:
        """The same examples, noise and times at every step."""
        if not (rows := [row for row in self._held_out_loader.window(0) if row.examples]):
            logger.info("the data has no held-out examples, so there is no validation")
        batches = itertools.islice(itertools.batched(rows, self._config.rows), self._config.validation_batches)
        return [self._sharder.build_batch(self._held_out_loader, batch) for batch in batches]

    def _write_samples(self, state: TrainState, step: int, writer: MetricsWriter | None) -> None:
        weights = HostWeights(state.weights)
        if not writer:
            return
        try:
            checkpoint, lora_scale = self._directory.initial_checkpoint, self._config.lora_scale
            for result in generate_samples(
                self._sample_requests, checkpoint, weights, lora_scale, self._step.precision
            ):
                if result.error:
                    raise result.error
                writer.write_sample(step, result)
        except Exception as error:  # such as running out of memory, which must not end the run
            warnings.warn(f"no samples at step {step}: {format_error(error)[:300]}", stacklevel=1)


def _fetch_during_step(batches: Iterator[Any], pending: StepMetrics) -> tuple[Any, float]:
    """The next batch, and the seconds for which the devices were idle before it arrived."""
    finish_times: list[float] = []

    def wait_for_step() -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # raised again when the result is read
            pending.is_applied.block_until_ready()
        finish_times.append(time.perf_counter())

    (thread := threading.Thread(target=wait_for_step, daemon=True)).start()
    batch, arrival_time = next(batches), time.perf_counter()
    thread.join()
    return batch, max(0.0, arrival_time - finish_times[0])
