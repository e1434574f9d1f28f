"""Opens a checkpoint wherever it is: a PyTorch directory, a dotsjax directory, a bucket or the Hub."""

import hashlib
import os
import re
from pathlib import Path

import filelock
from etils import epath

from dotsjax.checkpoint.base import METADATA, METADATA_FILE, PARTS, RUN_METADATA_FILE, RUN_STEPS, SPARE, Checkpoint
from dotsjax.checkpoint.torch_checkpoint import WEIGHT_FILES, TorchCheckpoint
from dotsjax.constants import BUNDLED, NANO
from dotsjax.errors import CheckpointError, InputError, format_error
from dotsjax.storage.atomic import create_directory_atomically
from dotsjax.storage.checksums import CHECKSUMS_FILE
from dotsjax.storage.paths import PathLike, as_path, get_cache_directory, is_remote, list_files_recursively

_ORBAX_FILES = (METADATA_FILE, *(f"{part}/*" for part in (*PARTS, SPARE)))


def open_checkpoint(source: PathLike, revision: str | None = None) -> Checkpoint:
    directory = locate(source, revision)
    if run := _run_of(directory):
        from dotsjax.checkpoint.run_checkpoint import TrainingRunCheckpoint

        return TrainingRunCheckpoint(run, None if run == directory else int(directory.resolve().name))
    if not (directory / METADATA_FILE).exists():
        return TorchCheckpoint(directory)
    from dotsjax.checkpoint.orbax_checkpoint import OrbaxCheckpoint  # Orbax takes a second to import

    return OrbaxCheckpoint(directory)


def _run_of[AnyPath: (Path, epath.Path)](directory: AnyPath) -> AnyPath | None:
    """The run directory that `directory` is, or is a saved step of."""
    whole = directory if is_remote(directory) else directory.resolve()
    run = whole.parent.parent if whole.name.isdecimal() and whole.parent.name == RUN_STEPS else directory
    return run if (run / RUN_METADATA_FILE).exists() else None


def locate(source: PathLike, revision: str | None = None) -> Path:
    """A local directory with the checkpoint's files, downloaded if need be."""
    name = os.fspath(source)
    directory = Path(name).expanduser()
    if source == NANO and not any((directory / own).exists() for own in ("config.json", RUN_METADATA_FILE)):
        directory = BUNDLED / NANO
    if not is_remote(name) and not directory.exists():
        if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
            return _from_hub(name, revision)
        raise CheckpointError(
            f"no checkpoint at {name}: no such directory, and not {NANO} or a Hub id such as owner/name"
        )
    if revision is not None:
        raise InputError(f"revision {revision!r} applies to a Hub id, but {name} is a directory")
    if is_remote(name):
        return _from_bucket(name)
    if not directory.is_dir():
        raise CheckpointError(f"{name} is a file; a checkpoint is a directory")
    return directory


def _from_hub(repository: str, revision: str | None) -> Path:
    import huggingface_hub

    expected = [*METADATA, *WEIGHT_FILES, *_ORBAX_FILES, CHECKSUMS_FILE]
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=expected))
    except Exception as error:  # the Hub's errors, or those of whichever HTTP client it uses
        cause = format_error(error)[:240]
        raise CheckpointError(f"{repository} is not a directory and cannot be fetched from the Hub: {cause}") from error


def _from_bucket(url: str) -> Path:
    """Copy the directory into the cache, once for each state of its files."""
    named = as_path(url)
    if root := _run_of(named):
        from dotsjax.checkpoint.run_checkpoint import list_weight_files

        files = list_weight_files(root, None if root == named else int(named.name))
    else:
        root, files = named, sorted(list_files_recursively(named)) if named.exists() else []
    if not files:
        raise CheckpointError(f"no checkpoint at {url}")
    state = [(os.fspath(file), stat.length, stat.mtime) for file in files for stat in [file.stat()]]
    copy = get_cache_directory() / "models" / hashlib.sha256(repr(state).encode()).hexdigest()[:24]
    copy.parent.mkdir(exist_ok=True)
    with filelock.FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            with create_directory_atomically(copy) as partial:
                for file in files:
                    target = (partial / file.relative_to(root)).resolve()
                    if target.is_relative_to(partial):
                        target.parent.mkdir(parents=True, exist_ok=True)
                        file.copy(target)
    return copy
