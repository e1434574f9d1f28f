"""A training run, read as a checkpoint: its initial model, overlaid with the weights of a saved step."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import numpy as np
from etils import epath

from dotsjax.checkpoint.base import COMMIT_FILE, RUN_METADATA_FILE, RUN_START, RUN_STEPS, Checkpoint
from dotsjax.checkpoint.orbax_checkpoint import OrbaxCheckpoint, Tree, read_metadata
from dotsjax.errors import CheckpointError
from dotsjax.storage.checksums import CHECKSUMS_FILE
from dotsjax.storage.json_files import read_record
from dotsjax.storage.paths import PathLike, as_path, list_files_recursively

WEIGHTS = "weights"
_SAVE_RECORD = "_CHECKPOINT_METADATA"  # Orbax's, with the time of the save


def parse_step_name(name: str) -> int | None:
    """The step that a directory holds, or that Orbax is saving into it."""
    match = re.fullmatch(r"(\d+)(\.orbax-checkpoint-tmp.*)?", name)
    return int(match[1]) if match else None


def list_saved_steps(run: PathLike) -> list[int]:
    """Those whose save was completed."""
    directory = as_path(run) / RUN_STEPS
    candidates = [path for path in directory.iterdir() if path.name.isdecimal()] if directory.exists() else []
    return sorted(int(path.name) for path in candidates if _is_committed(path))


def _is_committed(step_directory: epath.Path) -> bool:
    # Older Orbax releases write no commit file on a local disk, only the time of the commit.
    record = read_record(step_directory / _SAVE_RECORD, ["commit_timestamp_nsecs"])
    return bool(record and record["commit_timestamp_nsecs"]) or (step_directory / COMMIT_FILE).exists()


def _get_step_directory(run: PathLike, step: int | None) -> epath.Path:
    steps = list_saved_steps(run)
    if not steps or step not in (None, *steps):
        raise CheckpointError(
            f"the run in {run} has not saved {'a checkpoint yet' if step is None else f'step {step}'}"
        )
    return as_path(run) / RUN_STEPS / str(steps[-1] if step is None else step)


def list_weight_files(run: epath.Path, step: int | None) -> list[epath.Path]:
    """All that `TrainingRunCheckpoint` reads, which leaves out the optimizer and the other steps."""
    step_directory = _get_step_directory(run, step)
    trees = [*list_files_recursively(run / RUN_START), *list_files_recursively(step_directory / WEIGHTS)]
    checksums = [step_directory / CHECKSUMS_FILE] if (step_directory / CHECKSUMS_FILE).exists() else []
    return sorted([run / RUN_METADATA_FILE, step_directory / _SAVE_RECORD, *trees, *checksums])


def merge_lora_adapter(weight: np.ndarray, down: np.ndarray, up: np.ndarray, scale: float) -> np.ndarray:
    """A weight with its LoRA adapter merged in, in float32."""
    merged = up.reshape(*down.shape[:-2], -1, up.shape[-1]) @ (np.float32(scale) * down)
    return np.add(merged := merged.reshape(weight.shape), weight, out=merged)


class Tensors(Protocol):
    shapes: dict[str, tuple[int, ...]]

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]: ...


def read_trained_weight(name: str, initial_checkpoint: Checkpoint, trained: Tensors, lora_scale: float) -> np.ndarray:
    adapter = [name.removesuffix("weight") + f"adapter.{half}" for half in ("down", "up")]
    weight = trained.read([name])[name] if name in trained.shapes else initial_checkpoint.read(name)
    if not name.endswith(".weight") or adapter[0] not in trained.shapes:
        return weight
    factors = trained.read(adapter)
    return merge_lora_adapter(weight, factors[adapter[0]], factors[adapter[1]], lora_scale)


class TrainingRunCheckpoint(Checkpoint):
    def __init__(self, run: Path, step: int | None = None) -> None:
        """The latest saved step, unless one is named."""
        self._lora_scale = read_metadata(run / RUN_METADATA_FILE)["lora_scale"]
        self._step_directory = Path(_get_step_directory(run, step)).resolve()
        self._initial_checkpoint, self._trained = OrbaxCheckpoint(run / RUN_START), Tree(self._step_directory / WEIGHTS)
        self.directory, self.config, self.tokenizer = (
            self._initial_checkpoint.directory,
            self._initial_checkpoint.config,
            self._initial_checkpoint.tokenizer,
        )

    def read(self, name: str) -> np.ndarray:
        return read_trained_weight(name, self._initial_checkpoint, self._trained, self._lora_scale)

    def read_unused_tensors(self) -> dict[str, np.ndarray]:
        return self._initial_checkpoint.read_unused_tensors()

    def get_model_digest(self) -> str:
        return hashlib.sha256(
            self._initial_checkpoint.get_model_digest().encode() + (self._step_directory / _SAVE_RECORD).read_bytes()
        ).hexdigest()
