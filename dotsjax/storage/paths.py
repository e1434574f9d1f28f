"""Local and `gs://` paths."""

import os
from collections.abc import Iterator
from pathlib import Path

import fsspec
import fsspec.config
import platformdirs
from etils import epath

from dotsjax.errors import InputError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> epath.Path:
    name = os.path.expanduser(path)
    if is_remote(name):
        if not name.startswith("gs://"):
            raise InputError(f"cannot use {name}: a path must be local or start with gs://")
        try:
            fsspec.get_filesystem_class("gcs")
        except ImportError:
            raise InputError(f"cannot use {name} without gcsfs: pip install gcsfs") from None
        # Other hosts write to the same directories, so a cached listing would be stale.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(name)


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def resolve_path(path: PathLike) -> str:
    """The absolute path, with symlinks followed."""
    name = os.path.expanduser(path)
    try:
        return name if is_remote(name) else os.path.realpath(name)
    except ValueError:  # an invalid file name, which opening it will report
        return name


def is_occupied(path: epath.Path) -> bool:
    """Unlike `exists`, true for a dangling symlink."""
    return path.exists() if is_remote(path) else os.path.lexists(path)


def make_directory(directory: epath.Path) -> None:
    if not is_remote(directory):  # a bucket has no directories
        directory.mkdir(parents=True, exist_ok=True)


def list_files_recursively(directory: epath.Path) -> Iterator[epath.Path]:
    # Not `walk`, whose paths lose their gs://.
    for child in directory.iterdir():
        if child != directory:  # a bucket may hold an object that marks the directory itself
            yield from list_files_recursively(child) if child.is_dir() else [child]


def list_file_sizes(directory: epath.Path) -> dict[str, int]:
    """The size of each file by its name. A bucket is listed once, not queried for each file."""
    if not directory.exists():
        return {}
    if not is_remote(directory):
        return {entry.name: entry.stat().st_size for entry in os.scandir(directory) if entry.is_file()}
    entries = fsspec.filesystem("gcs").ls(os.fspath(directory), detail=True)
    return {os.path.basename(entry["name"]): entry["size"] for entry in entries}


def get_cache_directory() -> Path:
    """Private to the user, because whoever can write compiled programs there can run code."""
    directory = Path(os.environ.get("DOTSJAX_CACHE") or platformdirs.user_cache_dir("dotsjax"))
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    return directory
