"""Our own checkpoint directory: the metadata files, `dotsjax.json`, and Orbax trees of the stacked weights."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from dotsjax.checkpoint.base import COMMIT_FILE, METADATA_FILE, PARTS, SPARE, Checkpoint, read_json
from dotsjax.errors import CheckpointError, format_error, report_write_errors
from dotsjax.model.network import Network, flatten_weights
from dotsjax.storage.checksums import verify_checksums, write_checksums

FORMAT_VERSION = 1


def _make_checkpointer(compressed: bool = False) -> ocp.Checkpointer:
    # Each host reads and writes by itself, with no barrier among hosts.
    host_index = jax.process_index()
    single_host_options = (
        ocp.options.MultiprocessingOptions(host_index, {host_index}) if jax.process_count() > 1 else None
    )
    options: dict[str, Any] = {"multiprocessing_options": single_host_options} if single_host_options else {}
    numpy_handler = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    types = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, numpy_handler), (jax.Array, ocp.type_handlers.get_type_handler(jax.Array))
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, use_compression=compressed, type_handler_registry=types, **options
    )
    return ocp.Checkpointer(handler, **options)


class Tree:
    """A flat Orbax tree, whose tensors are read into host memory."""

    def __init__(self, path: Path) -> None:
        # The bare handler, since a checkpointer warns of a tree that is part of a larger save.
        self._path, self._handler = epath.Path(path), _make_checkpointer().handler
        # At the first read, so that a job pays only for the trees that it uses.
        self._verify_once = functools.cache(lambda: verify_checksums(path.parent, f"{path.name}/"))
        try:
            leaves = self._handler.metadata(self._path).tree
            self.shapes = {name: tuple(leaf.shape) for name, leaf in leaves.items()}
        except Exception as error:  # Orbax and TensorStore raise many kinds
            self._verify_once()  # names the damaged file, if there are checksums
            raise self._make_damage_error(error) from error

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        self._verify_once()
        as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        request = ocp.args.PyTreeRestore(dict.fromkeys(as_numpy, 0), as_numpy, partial_restore=True)
        try:
            return self._handler.restore(self._path, args=request)
        except Exception as error:
            raise self._make_damage_error(error) from error

    def _make_damage_error(self, error: Exception) -> CheckpointError:
        return CheckpointError(f"{self._path} is truncated or damaged: {format_error(error)[:200]}")


def read_metadata(path: Path) -> dict[str, Any]:
    metadata = read_json(path)
    if (version := metadata.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(
            f"{path.parent} has format version {version}; this dotsjax reads version {FORMAT_VERSION}"
        )
    return metadata


class OrbaxCheckpoint(Checkpoint):
    def __init__(self, directory: Path) -> None:
        self._metadata = read_metadata(directory / METADATA_FILE)
        super().__init__(directory.resolve(), tuple(part for part in PARTS if part != "speaker"))
        self._trees = {part: Tree(self.directory / part) for part in _list_parts(self)}
        actual_shapes = {name: shape for tree in self._trees.values() for name, shape in tree.shapes.items()}
        self._check_shapes(
            actual_shapes, {name: weight.shape for name, weight in flatten_weights(Network(self.config)).items()}
        )
        self._prefetched: dict[str, np.ndarray] = {}

    def read(self, name: str) -> np.ndarray:
        tree = self._trees[part := name.partition(".")[0]]
        if name not in self._prefetched:
            # The core comes a tensor at a time to bound memory; the other parts are many small tensors.
            self._prefetched |= tree.read([name] if part == "core" else tree.shapes)
        return self._prefetched.pop(name)

    def read_unused_tensors(self) -> dict[str, np.ndarray]:
        return (tree := Tree(self.directory / SPARE)).read(tree.shapes) if (self.directory / SPARE).exists() else {}

    def get_model_digest(self) -> str:
        return self._metadata["identity"]


def _list_parts(checkpoint: Checkpoint) -> list[str]:
    return [part for part in PARTS if part != "speaker" or checkpoint.config.speaker_encoder]


def write_trees(checkpoint: Checkpoint, directory: Path, *, compressed: bool = False) -> None:
    names = flatten_weights(Network(checkpoint.config))
    for part in _list_parts(checkpoint):
        _save_tree(
            directory / part, {name: checkpoint.read(name) for name in names if name.startswith(f"{part}.")}, compressed
        )
    if spare := checkpoint.read_unused_tensors():
        _save_tree(directory / SPARE, spare, compressed)
    write_checksums(directory, (file for tree in (*PARTS, SPARE) for file in _list_tree_files(directory / tree)))
    metadata = {"format_version": FORMAT_VERSION, "identity": checkpoint.get_model_digest()}
    (directory / METADATA_FILE).write_text(json.dumps(metadata, indent=2) + "\n")


def _list_tree_files(tree: Path) -> list[Path]:
    return [file for file in tree.rglob("*") if file.is_file() and file.name != COMMIT_FILE]


def _save_tree(path: Path, tree: dict[str, np.ndarray], compressed: bool) -> None:
    with report_write_errors(path.name, ValueError):  # TensorStore's for a full disk
        _make_checkpointer(compressed).save(path, ocp.args.PyTreeSave(tree))
