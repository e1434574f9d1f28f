"""What a config needs of its pod, from compiling the step for simulated devices."""

import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dotsjax.checkpoint.sizes import RELEASED, TINY, merged
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.data.dataset import PreparedDataset
from dotsjax.data.loader import Loader
from dotsjax.data.mixture import PackedLengths
from dotsjax.data.packing import row_size
from dotsjax.errors import InputError, format_suggestion
from dotsjax.model.config import ModelConfig
from dotsjax.runtime.compilation import use_compilation_cache
from dotsjax.runtime.sharding import make_training_mesh
from dotsjax.training.config import TrainConfig
from dotsjax.training.initial_checkpoint import create_initial_checkpoint, get_config_overrides, read_stored_config
from dotsjax.training.train_step import TrainStep
from dotsjax.training.usage import CHIPS, Chip, FlopCounter, TokenCounts

_RELEASED_OWNER = "dots-studio/"  # all its checkpoints have one size, so none need be downloaded
_TOKENS_PER_PATCH, _EDIT_FRACTION = 0.55, 11 / 59


class ResourceEstimate(NamedTuple):
    """Bytes are per chip."""

    step: TrainStep
    executable: jax.stages.Compiled
    chip: Chip
    from_data: bool
    state_bytes: int
    total_bytes: int
    flops: float
    audio_hours: float

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.chip.memory_gb * 1e9


def simulate_devices(chips: int) -> None:
    """Call before JAX starts."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", chips)


def build_pod_step(config: TrainConfig, *, kernel: str | None = None) -> tuple[TrainStep, list[PackedLengths]]:
    """The step as the pod would run it, and a sample of the examples."""
    if config.pod.chip not in CHIPS:
        raise InputError(f"pod.chip: unknown chip {config.pod.chip!r}; {format_suggestion(config.pod.chip, CHIPS)}")
    mesh = make_training_mesh(jax.devices("cpu")[: config.pod.chips], dict(config.mesh))
    model, size, max_patch_count, sample = (_measure_lengths if config.data.sources else _assume_lengths)(config)
    config = config.model_copy(update={"attention": kernel or config.attention})
    return TrainStep(model, config, mesh, size, max_patch_count, CHIPS[config.pod.chip].platform), sample


def estimate_resources(config: TrainConfig) -> ResourceEstimate:
    use_compilation_cache()
    step, sample = build_pod_step(config, kernel="plain")  # which, like the chips' kernels, keeps no logits
    executable = step.compile(1)
    memory = executable.memory_analysis()
    assert memory is not None
    total = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    lengths = np.array(sample, float)
    scale = config.rows * step.row_size.target_patch_count / lengths[:, 2].sum()
    token_counts = TokenCounts(
        *(scale * x.sum(axis=0) for x in (lengths[:, :3], lengths[:, :3] ** 2 / 2, lengths[:, 3]))
    )
    return ResourceEstimate(
        step,
        executable,
        CHIPS[config.pod.chip],
        from_data=bool(config.data.sources),
        state_bytes=sum(map(count_shard_bytes, jax.tree.leaves((step.abstract_state, step.abstract_frozen)))),
        total_bytes=total - memory.alias_size_in_bytes,
        flops=FlopCounter(step.model, step.abstract_state.weights, step.abstract_frozen.core).flops(token_counts),
        audio_hours=token_counts.inputs[2] * step.model.patch_seconds / 3600,
    )


def count_shard_bytes(array: Any) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def _measure_lengths(config: TrainConfig) -> tuple[ModelConfig, PackedLengths, int, list[PackedLengths]]:
    dataset, source = (
        PreparedDataset(config.data.sources),
        open_checkpoint(config.model.checkpoint, config.model.revision),
    )
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = create_initial_checkpoint(source, config, dataset, Path(directory))
    loader = Loader(dataset, config.data, checkpoint.config, checkpoint.tokenizer, config.seed)
    return (
        checkpoint.config,
        loader.size,
        loader.max_patch_count,
        [e.size for row in loader.window(0) for e in row.examples],
    )


def _assume_lengths(config: TrainConfig) -> tuple[ModelConfig, PackedLengths, int, list[PackedLengths]]:
    """The paper's fraction of edits, with lengths spread evenly."""
    name = config.model.checkpoint
    if config.synthetic or name.startswith(_RELEASED_OWNER):
        size = merged(TINY, {"llm": {"vocab_size": 512}}) if config.synthetic else RELEASED
    else:
        size = read_stored_config(open_checkpoint(name, config.model.revision))
    model, sample = ModelConfig.model_validate(merged(size, get_config_overrides(config.model.scratch))), []
    max_patch_count = config.data.get_max_patch_count(model.patch_seconds)
    for targets in np.linspace(math.ceil(max_patch_count / 20), max_patch_count, 64).astype(int).tolist():
        for is_edit in np.arange(59) < 59 * _EDIT_FRACTION:
            text, input_patches = (
                math.ceil(targets * _TOKENS_PER_PATCH) * (3 if is_edit else 1) + 10,
                targets * (1 + is_edit),
            )
            labels = {"none": 0, "end": 1, "text": text}[config.data.cross_entropy]
            sample.append(PackedLengths(text + input_patches, input_patches, targets, labels, 1))
    return model, row_size(sample, config.data.row_patches, max_patch_count), max_patch_count, sample
