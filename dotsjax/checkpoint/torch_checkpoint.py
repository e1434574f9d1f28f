"""The reference's checkpoint directory, read and written without PyTorch."""

import functools
import hashlib
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy the bfloat16 that safetensors asks it for
import numpy as np
import safetensors
import safetensors.numpy

from dotsjax.checkpoint.base import Checkpoint
from dotsjax.checkpoint.config_digest import serialize_config
from dotsjax.checkpoint.latent_stats import read_stats, write_stats
from dotsjax.checkpoint.table import CORE_FILE, SPEAKER_FILE, STATS_FILE, VAE_FILE, conversion_table, is_spare
from dotsjax.errors import CheckpointError, format_error, report_write_errors
from dotsjax.model.config import ModelConfig
from dotsjax.storage.checksums import verify_checksums, write_checksums

TENSOR_FILES = (CORE_FILE, VAE_FILE, SPEAKER_FILE)
_FIRST_CHANNELS = 12  # of the VAE's encoder in the reference, whatever the config says
WEIGHT_FILES = (*TENSOR_FILES, STATS_FILE)
_HEAD, _EMBEDDING = "llm.lm_head.weight", "llm.model.embed_tokens.weight"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
# Pages of an open file count as our memory, so files are closed after this many bytes.
_MAX_MAPPED_BYTES = 16 << 20


class TorchCheckpoint(Checkpoint):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory, WEIGHT_FILES)
        self._table = conversion_table(self.config)
        self._verify_once = functools.cache(functools.partial(verify_checksums, directory))
        self._verify_once(STATS_FILE)
        self._stats = read_stats(directory / STATS_FILE)
        self._unused_tensor_files: dict[str, str] = {}
        self._mapped: dict[str, Any] = {}
        self._bytes_mapped = 0
        actual_shapes = {f"{STATS_FILE}:{name}": values.shape for name, values in self._stats.items()}
        for file in TENSOR_FILES if self.config.speaker_encoder else (CORE_FILE, VAE_FILE):
            with self._open_file(file) as tensors:
                for name in tensors.offset_keys():
                    tensor = tensors.get_slice(name)
                    if is_spare(file, name):
                        self._unused_tensor_files[name] = file
                    elif tensor.get_dtype() not in _FLOAT_TYPES:
                        raise CheckpointError(
                            f"{name} in {directory / file} is {tensor.get_dtype()}, not floating point"
                        )
                    elif not (name == _HEAD and self._repeats_embedding(tensors)):
                        actual_shapes[f"{file}:{name}"] = tuple(tensor.get_shape())
        entries = self._table.values()
        self._check_shapes(
            actual_shapes, {f"{e.file}:{name}": shape for e in entries for name, shape in e.source_shapes()}
        )

    def read(self, name: str) -> np.ndarray:
        entry = self._table[name]
        if entry.file == STATS_FILE:
            return self._stats[entry.sources[0][0]]
        layers = (
            entry.layout.join(self._read_tensors(entry.file, names), entry.layer_shape) for names in entry.sources
        )
        first = next(layers)
        if not entry.stacked:
            return np.ascontiguousarray(first)
        stack = np.empty(entry.shape, first.dtype)  # filled a layer at a time, to hold each only once
        stack[0] = first
        for index, layer in enumerate(layers, start=1):
            stack = stack if layer.dtype == stack.dtype else stack.astype(np.float32)
            stack[index] = layer
        return stack

    def read_unused_tensors(self) -> dict[str, np.ndarray]:
        return {name: self._read_tensors(file, [name])[0] for name, file in self._unused_tensor_files.items()}

    def get_model_digest(self) -> str:
        digest = hashlib.sha256(serialize_config(self.config))
        for values in self._stats.values():
            digest.update(values.tobytes())
        for file in TENSOR_FILES:
            with self._open_file(file) as tensors:
                # The first rows of every tensor: any training changes them, and they are quick to read.
                for name in sorted(tensors.offset_keys()):
                    if shape := (tensor := tensors.get_slice(name)).get_shape():
                        digest.update(tensor[: min(shape[0], 1 + 1024 // math.prod(shape[1:]))].tobytes())
        return digest.hexdigest()

    def _repeats_embedding(self, tensors: Any) -> bool:
        if not self.config.lm.tie_word_embeddings or _EMBEDDING not in tensors.offset_keys():
            return False
        return np.array_equal(tensors.get_tensor(_HEAD), tensors.get_tensor(_EMBEDDING))

    def _read_tensors(self, file: str, names: list[str]) -> list[np.ndarray]:
        if file not in self._mapped:
            self._verify_once(file)
            self._mapped[file] = self._open_file(file)
        tensors = [self._mapped[file].get_tensor(name) for name in names]
        self._bytes_mapped += sum(tensor.nbytes for tensor in tensors)
        if self._bytes_mapped > _MAX_MAPPED_BYTES:
            self._mapped, self._bytes_mapped = {}, 0
        return tensors

    def _open_file(self, file: str) -> Any:
        try:
            return safetensors.safe_open(self.directory / file, framework="numpy")
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{self.directory / file} is truncated or damaged: {format_error(error)}") from error


def export_tensors(checkpoint: Checkpoint, directory: Path) -> None:
    if (channels := checkpoint.config.vae.downsample_channels[0]) != _FIRST_CHANNELS:
        raise CheckpointError(f"the reference needs downsample_channels to start at {_FIRST_CHANNELS}, not {channels}")
    table, unused_tensors = conversion_table(checkpoint.config), checkpoint.read_unused_tensors()
    for file in WEIGHT_FILES:
        tensors = {name: tensor for name, tensor in unused_tensors.items() if is_spare(file, name)}
        # Largest first, while the most memory is free: splitting holds a tensor twice.
        for name, entry in sorted(table.items(), key=lambda item: -math.prod(item[1].shape)):
            if entry.file == file:
                tensor = checkpoint.read(name)
                for layer, names in zip(tensor if entry.stacked else [tensor], entry.sources, strict=True):
                    tensors.update(zip(names, entry.layout.split(layer), strict=True))
        if file == SPEAKER_FILE and not checkpoint.config.speaker_encoder:
            tensors = _make_placeholder_speaker(checkpoint.config)
        write_tensor_file(directory / file, make_batch_counters(tensors) | tensors)
    write_checksums(directory, (directory / file for file in WEIGHT_FILES))


def make_batch_counters(names: Iterable[str]) -> dict[str, np.ndarray]:
    """What PyTorch stores beside each batch norm, and requires to be there."""
    stems = (name.removesuffix("running_var") for name in names if name.endswith("running_var"))
    return {f"{stem}num_batches_tracked": np.array(0, np.int64) for stem in stems}


def _make_placeholder_speaker(config: ModelConfig) -> dict[str, np.ndarray]:
    """The reference needs a speaker encoder. This one gives zeros, and the model's DiT ignores any vector."""
    entries = conversion_table(config.model_copy(update={"speaker_encoder": True})).values()
    shapes = (pair for entry in entries if entry.file == SPEAKER_FILE for pair in entry.source_shapes())
    return {name: np.full(shape, name.endswith("running_var"), np.float32) for name, shape in shapes}


def write_tensor_file(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    if path.name == STATS_FILE:
        write_stats(path, contiguous)
        return
    with report_write_errors(path.name, safetensors.SafetensorError):
        safetensors.numpy.save_file(contiguous, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library leaves it readable by its owner alone
