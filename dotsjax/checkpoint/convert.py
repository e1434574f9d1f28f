"""Conversion between the PyTorch layout and ours."""

from collections.abc import Callable
from pathlib import Path

from dotsjax.checkpoint.base import CHECKPOINT_FILES, LICENSE_FILE, Checkpoint
from dotsjax.checkpoint.orbax_checkpoint import write_trees
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.checkpoint.torch_checkpoint import export_tensors
from dotsjax.errors import InputError
from dotsjax.storage.atomic import create_directory_atomically
from dotsjax.storage.paths import PathLike, resolve_path


def convert(source: PathLike, destination: PathLike, *, revision: str | None = None, overwrite: bool = False) -> None:
    """Write any checkpoint as a dotsjax directory."""
    _rewrite(source, destination, revision, overwrite, write_trees)


def export(source: PathLike, destination: PathLike, *, revision: str | None = None, overwrite: bool = False) -> None:
    """Write any checkpoint as a directory that the PyTorch reference loads."""
    _rewrite(source, destination, revision, overwrite, export_tensors)


def _rewrite(
    source: PathLike,
    destination: PathLike,
    revision: str | None,
    overwrite: bool,
    write_weights: Callable[[Checkpoint, Path], None],
) -> None:
    target = Path(resolve_path(destination))
    if target.is_dir() and any(target.iterdir()) and not (target / "llm_config.json").exists():
        raise InputError(f"{destination} is not a checkpoint and is never replaced; name a new or empty directory")
    with create_directory_atomically(destination, replace=CHECKPOINT_FILES if overwrite else ()) as staging:
        checkpoint = open_checkpoint(source, revision)
        if checkpoint.directory.resolve().is_relative_to(target):
            raise InputError(f"{destination} holds the source; write to another directory")
        checkpoint.copy_metadata(staging)
        old_license, new_license = target / LICENSE_FILE, staging / LICENSE_FILE
        if old_license.exists() and new_license.exists():
            if old_license.read_bytes() != new_license.read_bytes():
                raise InputError(f"{old_license} differs from the licence of {source}; move it, then run again")
            new_license.unlink()
        write_weights(checkpoint, staging)
