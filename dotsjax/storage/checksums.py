"""Checksums of files that are written to be read back."""

import base64
import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import fsspec
import xxhash

from dotsjax.errors import CheckpointError, InputError
from dotsjax.storage.atomic import write_atomically
from dotsjax.storage.json_files import read_json_object
from dotsjax.storage.paths import PathLike, as_path, is_remote

CHECKSUMS_FILE = "dotsjax-checksums.json"
_XXH3, _CRC32C = "xxh3:", "crc32c:"
_THREAD_COUNT = 16


def compute_content_checksum(content: bytes) -> str:
    return _XXH3 + xxhash.xxh3_64_hexdigest(content)


def compute_file_checksum(path: PathLike, *, like: str | None = None) -> str | None:
    """None if the file does not exist. `like` is an earlier checksum, whose algorithm is then used.

    By default a bucket's object gives the CRC32C in its metadata, and is not downloaded.
    """
    file_path = as_path(path)
    try:
        if is_remote(path) and (like or _CRC32C).startswith(_CRC32C):
            stored = fsspec.filesystem("gcs").info(os.fspath(path)).get("crc32c")
            if stored:
                return _CRC32C + stored
        with file_path.open("rb") as file:
            if not (like or _XXH3).startswith(_CRC32C):
                return _XXH3 + hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
            import google_crc32c  # only for files that were written to a bucket

            checksum = google_crc32c.Checksum()
            for block in iter(lambda: file.read(1 << 20), b""):
                checksum.update(block)
            return _CRC32C + base64.b64encode(checksum.digest()).decode()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def has_checksum(path: PathLike, expected: str) -> bool:
    return compute_file_checksum(path, like=expected) == expected


def compute_sha256(path: str) -> str | None:
    """None if the file cannot be read; whoever needs its content will report the cause."""
    try:
        with as_path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]
    except Exception:
        return None


def write_checksums(directory: PathLike, files: Iterable[PathLike]) -> None:
    """Record the checksums of `files`, which are under `directory`."""
    root, paths = as_path(directory), sorted(map(as_path, files))
    with ThreadPoolExecutor(_THREAD_COUNT) as threads:
        checksums = threads.map(compute_file_checksum, paths)
        by_name = {path.relative_to(root).as_posix(): value for path, value in zip(paths, checksums, strict=True)}
    write_atomically(root / CHECKSUMS_FILE, json.dumps(by_name, indent=2).encode())


def verify_checksums(directory: PathLike, prefix: str = "", *, host_index: int = 0, host_count: int = 1) -> None:
    """Raises `CheckpointError` if a recorded file whose relative path starts with `prefix` has changed.

    A directory without checksums passes. Each of `host_count` hosts verifies its own subset of the files.
    """
    root = as_path(directory)
    try:
        checksums = read_json_object(root / CHECKSUMS_FILE) or {}
    except InputError as error:
        raise CheckpointError(str(error)) from error
    names = sorted(name for name in checksums if name.startswith(prefix))[host_index::host_count]
    with ThreadPoolExecutor(_THREAD_COUNT) as threads:
        matches = threads.map(lambda name: has_checksum(root / name, str(checksums[name])), names)
        if damaged := next((name for name, is_match in zip(names, matches, strict=True) if not is_match), None):
            raise CheckpointError(
                f"{root / damaged} is missing, truncated or damaged: it does not match its checksum in {CHECKSUMS_FILE}"
            )
