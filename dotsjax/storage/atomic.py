"""Writes that no reader, crash or full disk can observe half done."""

import contextlib
import os
import shutil
import stat
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dotsjax.errors import InputError
from dotsjax.storage.ownership import make_ownership_error
from dotsjax.storage.paths import PathLike, as_path, is_remote, resolve_path

_MAX_REMOVAL_ATTEMPTS, _REMOVAL_INTERVAL_SECONDS = 40, 0.25


def write_atomically(
    path: PathLike, content: bytes | Iterable[bytes], scratch_directory: PathLike | None = None
) -> None:
    """Replace a file's content. A symlink is followed, and an existing file keeps its mode and owner.

    The temporary file is beside the target, or in `scratch_directory` if that is on the same file system.
    """
    blocks = [content] if isinstance(content, bytes) else content
    try:
        if not is_remote(path):
            _write_local_file(Path(resolve_path(path)), blocks, scratch_directory)
        elif isinstance(content, bytes):
            as_path(path).write_bytes(content)  # an object store shows an upload only when it is complete
        else:
            _upload_blocks(path, blocks)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error


def _make_partial_name() -> str:
    return f".{uuid.uuid4().hex}.partial"


def _write_local_file(target: Path, blocks: Iterable[bytes], scratch_directory: PathLike | None) -> None:
    previous = target.stat() if target.exists() else None
    if previous and not stat.S_ISREG(previous.st_mode):  # a pipe or a device must not be replaced
        with target.open("wb") as file:
            file.writelines(blocks)
        return
    if scratch_directory is None or os.stat(scratch_directory).st_dev != target.parent.stat().st_dev:
        scratch_directory = target.parent
    partial = Path(scratch_directory, _make_partial_name())
    try:
        partial.touch(mode=0o600 if previous else 0o666)
        with partial.open("wb") as file:
            if previous:
                with contextlib.suppress(PermissionError):
                    os.fchown(file.fileno(), previous.st_uid, previous.st_gid)
                with contextlib.suppress(PermissionError):  # file systems without modes
                    os.fchmod(file.fileno(), stat.S_IMODE(previous.st_mode))
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _upload_blocks(path: PathLike, blocks: Iterable[bytes]) -> None:
    partial = as_path(path).parent / _make_partial_name()
    try:
        with partial.open("wb") as file:
            for block in blocks:
                file.write(block)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def copy_atomically(source: PathLike, destination: PathLike) -> None:
    with as_path(source).open("rb") as file:
        write_atomically(destination, iter(lambda: file.read(1 << 24), b""))


@contextlib.contextmanager
def create_directory_atomically(path: PathLike, *, replace: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a staging directory, whose files appear at `path` if the block succeeds.

    Existing files that match a glob pattern in `replace` are then deleted. No other file is changed.
    """
    if is_remote(path):
        raise InputError(f"{path} is not a local directory; write locally, then copy it to the bucket")
    target = Path(resolve_path(path))
    if (target_exists := target.exists()) and not target.is_dir():
        raise InputError(f"{path} exists and is not a directory")
    if target_exists and not replace and any(target.iterdir()):
        raise InputError(f"{path} already exists; pass --overwrite to replace it")
    old_files = dict.fromkeys(file for pattern in replace for file in target.glob(pattern) if not file.is_dir())
    # Inside an existing target, which may be a mount point.
    staging = (target if target_exists else target.parent) / _make_partial_name()
    staging.mkdir(parents=True)
    try:
        yield staging
        os.sync()
        if target_exists:
            _swap_files(target, list(old_files), staging)
        else:
            staging.rename(target)
    except BaseException:
        _remove_failed_staging(staging)
        raise
    shutil.rmtree(staging, ignore_errors=True)


def _remove_failed_staging(staging: Path) -> None:
    """Asynchronous writes that are still in flight create the directory again."""
    for _ in range(_MAX_REMOVAL_ATTEMPTS):
        had_content = staging.exists() and any(staging.iterdir())
        shutil.rmtree(staging, ignore_errors=True)
        if not had_content:
            return
        time.sleep(_REMOVAL_INTERVAL_SECONDS)


def _swap_files(target: Path, old_files: Sequence[Path], staging: Path) -> None:
    """Every old file leaves before a new one arrives, so that an interruption cannot mix the two."""
    new_files = {target / file.relative_to(staging): file for file in staging.rglob("*") if not file.is_dir()}
    for path in new_files.keys() - old_files:
        if os.path.lexists(path):
            raise make_ownership_error(path)
    (backup := staging.with_suffix(".replaced")).mkdir()
    moves = [(file, backup / file.relative_to(target)) for file in old_files]
    moves += [(file, path) for path, file in new_files.items()]
    completed = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            completed.append((source, source.rename(destination)))
    except BaseException:
        for source, destination in reversed(completed):
            destination.rename(source)
        shutil.rmtree(backup)
        raise
    shutil.rmtree(backup)
    directories = {parent for file in old_files for parent in file.parents if target in parent.parents}
    for directory in sorted(directories, reverse=True):
        with contextlib.suppress(OSError):  # not empty
            directory.rmdir()
