"""Opens a run directory: sets up a new run, or checks that the config continues the one that is there."""

import contextlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
from etils import epath

from dotsjax.checkpoint.base import CHECKPOINT_FILES, LICENSE_FILE, RUN_METADATA_FILE, RUN_START, RUN_STEPS, Checkpoint
from dotsjax.checkpoint.orbax_checkpoint import FORMAT_VERSION, write_trees
from dotsjax.checkpoint.run_checkpoint import list_saved_steps, parse_step_name
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.data.dataset import PreparedDataset
from dotsjax.data.mixture import PackedLengths
from dotsjax.errors import InputError
from dotsjax.runtime.distributed import do_hosts_agree, wait_at_barrier
from dotsjax.storage.atomic import copy_atomically, create_directory_atomically, write_atomically
from dotsjax.storage.checksums import CHECKSUMS_FILE
from dotsjax.storage.json_files import read_json_object
from dotsjax.storage.ownership import ANY_CONTENT, OutputLayout, make_key_signature, make_ownership_error
from dotsjax.storage.paths import PathLike, as_path, is_remote, list_files_recursively
from dotsjax.training.config import TrainConfig
from dotsjax.training.initial_checkpoint import create_initial_checkpoint

# With the model's weights and the data's content, these keys decide what a saved step means.
_FIXED_KEYS = {"model": {"scratch"}, "optimizer": {"kind"}} | dict.fromkeys(
    ("data", "seed", "lora", "freeze", "unfreeze"), True
)
_VISIBILITY_TIMEOUT_SECONDS = 65  # NFS remembers for a minute that a file was not there
METRICS = "metrics.jsonl"
_STEP_ENTRIES = "weights", "optimizer", "progress", "_CHECKPOINT_METADATA", CHECKSUMS_FILE, "."
RUN_LAYOUT = OutputLayout(
    "train",
    markers={RUN_METADATA_FILE: make_key_signature("format_version", "source", "data", "config", "lora_scale")},
    files=dict.fromkeys((RUN_START, RUN_STEPS, METRICS, "samples/[0-9]*-[0-9]*.wav"), ANY_CONTENT),
)


class RunDirectory:
    def __init__(self, path: PathLike, config: TrainConfig, dataset: PreparedDataset) -> None:
        """Refuses a config that does not fit the run or the data. Nothing is written."""
        self.path, self._config, self._dataset = as_path(path), config, dataset
        self._scratch_directory = tempfile.TemporaryDirectory(prefix="dotsjax-")
        self.is_resuming = bool(list_saved_steps(path))
        self.metadata = read_json_object(self.path / RUN_METADATA_FILE) or {}
        if (version := self.metadata.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}; this dotsjax reads version {FORMAT_VERSION}")
        self._interrupted_saves = self._list_interrupted_saves() if jax.process_index() == 0 else []
        if self.is_resuming:
            self._check_resume()
            self.initial_checkpoint = open_checkpoint(self.path / RUN_START)
            return
        source = self._open_source()
        speaker = config.model.scratch.speaker_encoder if config.model.scratch else True
        dataset.check_encoders(source, speaker=speaker and source.config.speaker_encoder)
        self.initial_checkpoint = create_initial_checkpoint(source, config, dataset, Path(self._scratch_directory.name))
        self.metadata = {"format_version": FORMAT_VERSION, "source": source.get_model_digest(), "data": dataset.digest}
        self.metadata["source_config"] = source.get_config_digest()

    def _open_source(self) -> Checkpoint:
        return open_checkpoint(self._config.model.checkpoint, self._config.model.revision)

    def _check_resume(self) -> None:
        stored_config = TrainConfig.model_validate(self.metadata["config"])
        advice = "use the first command again, or another output directory"
        # Data and checkpoints are known by their content, so they may move.
        old, new = (
            _flatten_keys(c.model_dump(include=_FIXED_KEYS, exclude={"data": {"sources"}}))
            for c in (stored_config, self._config)
        )  # type: ignore[arg-type]
        for key in sorted(old.keys() | new.keys()):
            if old.get(key) != new.get(key):
                raise InputError(f"the run in {self.path} has {key}={old.get(key)}, not {new.get(key)}; {advice}")
        if self._dataset.digest != self.metadata["data"]:
            raise InputError(f"the run in {self.path} was started on other data than data.sources holds; {advice}")
        model = self._config.model
        may_differ = model != stored_config.model or Path(model.checkpoint).expanduser().exists()
        if may_differ and not self._is_recorded_source(self._open_source()):
            raise InputError(f"the run in {self.path} was started from another model than {model.checkpoint}; {advice}")

    def _is_recorded_source(self, source: Checkpoint) -> bool:
        is_same_config = self.metadata.get("source_config") in (None, source.get_config_digest())
        return is_same_config and source.get_model_digest() == self.metadata["source"]

    def initialize(self, row_size: PackedLengths) -> None:
        """Every host calls this before the first step. The first writes, and all make sure that they are one run."""
        config = self._config.model_copy(update={"synthetic": 0})
        self.metadata |= {"config": config.model_dump(mode="json"), "lora_scale": config.lora_scale, "row": row_size}
        settings = config.model_dump(exclude={"model": {"checkpoint"}, "data": {"sources"}})
        if not do_hosts_agree(
            "opened",
            [
                settings,
                self.metadata["source"],
                self.metadata["data"],
                self.initial_checkpoint.tokenizer.digest,
                row_size,
            ],
        ):
            raise InputError("the hosts differ in their config, model or data")
        if jax.process_index() == 0:
            self._write_files()
        wait_at_barrier("written")
        deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
        while not (metadata_file := self.path / RUN_METADATA_FILE).exists() and time.monotonic() < deadline:
            time.sleep(1)
        if not do_hosts_agree("shared", [metadata_file.exists(), self.is_resuming]):
            raise InputError(f"the hosts do not share {self.path}; use a bucket or a shared file system")

    def _write_files(self) -> None:
        write_atomically(
            self.path / RUN_METADATA_FILE, json.dumps(self.metadata, indent=2, ensure_ascii=False).encode()
        )
        for path in self._interrupted_saves:
            path.rmtree()
        if self.is_resuming:
            return
        target = self.path / RUN_START
        with contextlib.ExitStack() as stack:
            local = Path(stack.enter_context(tempfile.TemporaryDirectory()), "start") if is_remote(target) else target
            with create_directory_atomically(local, replace=(*CHECKPOINT_FILES, LICENSE_FILE)) as directory:
                self.initial_checkpoint.copy_metadata(directory)
                write_trees(self.initial_checkpoint, directory)
            if is_remote(target):
                for file in list(list_files_recursively(target)) if target.exists() else ():
                    if any(map(file.relative_to(target).match, CHECKPOINT_FILES)):
                        file.unlink()
                for file in list_files_recursively(as_path(local)):
                    copy_atomically(file, target / file.relative_to(local))

    def _list_interrupted_saves(self) -> list[epath.Path]:
        """Orbax's own cleanup would also delete any directory that the user keeps among the steps."""
        directory, complete_steps = self.path / RUN_STEPS, set(map(str, list_saved_steps(self.path)))
        paths = [path for path in directory.iterdir() if path.name not in complete_steps] if directory.exists() else []
        interrupted = [path for path in paths if parse_step_name(path.name) is not None]
        for path in interrupted:
            if not path.is_dir() or not all(child.name.startswith(_STEP_ENTRIES) for child in path.iterdir()):
                raise make_ownership_error(path, "train")
        return interrupted


def _flatten_keys(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flattened: dict[str, Any] = {}
    for key, value in values.items():
        flattened |= _flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flattened
