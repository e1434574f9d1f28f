"""What every kind of checkpoint offers."""

import abc
import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from dotsjax.checkpoint.config_digest import serialize_config
from dotsjax.checkpoint.table import CORE_FILE, SPEAKER_FILE, STATS_FILE, VAE_FILE
from dotsjax.errors import CheckpointError, format_error
from dotsjax.model.config import ModelConfig
from dotsjax.storage.checksums import CHECKSUMS_FILE
from dotsjax.text.tokenizer import SENTENCEPIECE_FILE, open_tokenizer

LICENSE_FILE = "LICENSE"
REQUIRED_METADATA = ("config.json", "llm_config.json", "tokenizer.json")
# Copied byte for byte in both directions, so keys that we do not know survive.
METADATA = (
    *REQUIRED_METADATA,
    SENTENCEPIECE_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    LICENSE_FILE,
)
# A dotsjax directory has this file, and an Orbax tree for each part so that frozen parts need not be written again.
METADATA_FILE = "dotsjax.json"
PARTS = ("core", "encoder", "decoder", "speaker")
SPARE = "spare"
# A run directory has this file, the checkpoint that it started from, and a directory for each saved step.
RUN_METADATA_FILE, RUN_START, RUN_STEPS = "train.json", "start", "checkpoints"
COMMIT_FILE = "commit_success.txt"  # Orbax tests only that it exists
_TREE_FILES = (
    *("_METADATA", "_CHECKPOINT_METADATA", "_sharding", COMMIT_FILE, "manifest.ocdbt"),
    *("d/*", "ocdbt.process_*/**/*", "array_metadatas/*"),
)
# Glob patterns of every file that belongs to a checkpoint in either layout. The licence may be the user's.
CHECKPOINT_FILES = (
    *(name for name in METADATA if name != LICENSE_FILE),
    *(METADATA_FILE, CHECKSUMS_FILE, CORE_FILE, VAE_FILE, SPEAKER_FILE, STATS_FILE),
    *(f"{tree}/{name}" for tree in (*PARTS, SPARE) for name in _TREE_FILES),
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {format_error(error)}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


class Checkpoint(abc.ABC):
    """A directory whose config, tokenizer and list of tensors have been checked. Tensors are read on demand."""

    def __init__(self, directory: Path, weight_files: tuple[str, ...]) -> None:
        if missing := [name for name in REQUIRED_METADATA + weight_files if not (directory / name).exists()]:
            raise CheckpointError(f"{directory} is not a complete checkpoint: it lacks {', '.join(missing)}")
        self.directory = directory
        self.tokenizer = open_tokenizer(directory)
        # Like the reference, size the embedding by the tokenizer and not by the config.
        lm = read_json(directory / "llm_config.json") | {"vocab_size": self.tokenizer.size}
        try:
            self.config = ModelConfig.model_validate(read_json(directory / "config.json") | {"llm": lm})
        except ValidationError as error:
            raise CheckpointError(f"unsupported config in {directory}: {format_error(error)}") from error

    @abc.abstractmethod
    def read(self, name: str) -> np.ndarray:
        """One weight of the stacked `Network`, in the type that it was stored in."""

    @abc.abstractmethod
    def read_unused_tensors(self) -> dict[str, np.ndarray]:
        """Tensors that nothing computes with, by their PyTorch names."""

    @abc.abstractmethod
    def get_model_digest(self) -> str:
        """A digest that tells this model from others, and that conversion keeps."""

    def get_config_digest(self) -> str:
        """A digest of the config and the tokenizer as they are now. `get_model_digest` misses edits to those files."""
        return hashlib.sha256(serialize_config(self.config) + self.tokenizer.digest.encode()).hexdigest()

    def copy_metadata(self, destination: Path) -> None:
        for name in METADATA:
            if (self.directory / name).exists():
                shutil.copyfile(self.directory / name, destination / name)

    def _check_shapes(self, found: Mapping[str, tuple[int, ...]], expected: Mapping[str, tuple[int, ...]]) -> None:
        faults = {
            "missing": [name for name in expected if name not in found],
            "unexpected": [name for name in found if name not in expected],
            "wrong shape": [
                f"{name} is {list(found[name])}, not {list(shape)}"
                for name, shape in expected.items()
                if found.get(name, shape) != shape
            ],
        }
        if report := [f"{kind} ({len(names)}): {', '.join(names)}" for kind, names in faults.items() if names]:
            raise CheckpointError(f"the tensors in {self.directory} do not match its config; {'; '.join(report)}")


class DerivedCheckpoint(Checkpoint):
    """The metadata files of `directory`, with weights that come from a function."""

    def __init__(self, directory: Path, weights: Callable[[str], np.ndarray], identity: str) -> None:
        super().__init__(directory, ())
        self._weights, self._identity = weights, identity

    def read(self, name: str) -> np.ndarray:
        return self._weights(name)

    def read_unused_tensors(self) -> dict[str, np.ndarray]:
        return {}

    def get_model_digest(self) -> str:
        return self._identity


def write_config(directory: Path, size: Mapping[str, Any]) -> None:
    """`size` is a config with the LM's under "llm"."""
    (directory / "llm_config.json").write_text(json.dumps(size["llm"], indent=2))
    (directory / "config.json").write_text(json.dumps({key: size[key] for key in size if key != "llm"}, indent=2))
