"""Keeps two live jobs out of one directory, while the hosts of one job share it and a killed job blocks nothing."""

import contextlib
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from dotsjax.errors import InputError
from dotsjax.storage.paths import is_remote

# A bucket has no locks, so a live job rewrites a lease this often; one that misses three beats is dead.
HEARTBEAT_SECONDS = 5.0
_LOCK_NAME = re.compile(r"[\w-]+\.\d+\.(lock|[0-9a-f]{32})")


def acquire_lock(directory: epath.Path, job_name: str, host_index: int) -> contextlib.AbstractContextManager[None]:
    """Raises `InputError` if another job, or this same host of this job, is alive in `directory`."""
    return (_acquire_lease if is_remote(directory) else _acquire_file_lock)(directory / "locks", job_name, host_index)


def _is_conflicting_lock(name: str, job_name: str, host_index: int) -> bool:
    """Locking truncates a file and a dead lease is deleted, so any other file in the directory is left alone."""
    return bool(_LOCK_NAME.fullmatch(name)) and (
        name.startswith(f"{job_name}.{host_index}.") or not name.startswith(f"{job_name}.")
    )


def _make_conflict_error(lock_directory: epath.Path) -> InputError:
    return InputError(
        f"another job is writing to {lock_directory.parent}; wait for it, or choose another output directory"
    )


@contextlib.contextmanager
def _acquire_file_lock(lock_directory: epath.Path, job_name: str, host_index: int) -> Iterator[None]:
    lock_directory.mkdir(parents=True, exist_ok=True)
    lock_path = lock_directory / f"{job_name}.{host_index}.lock"
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(os.fspath(lock_path), timeout=0))
            for other_path in lock_directory.iterdir():
                if other_path != lock_path and _is_conflicting_lock(other_path.name, job_name, host_index):
                    # Not at once: another host of this job may be trying the same lock.
                    with filelock.FileLock(os.fspath(other_path), timeout=1):
                        pass
        except filelock.Timeout:
            raise _make_conflict_error(lock_directory) from None
        yield


@contextlib.contextmanager
def _acquire_lease(lock_directory: epath.Path, job_name: str, host_index: int) -> Iterator[None]:
    lock_path, finished = lock_directory / f"{job_name}.{host_index}.{uuid.uuid4().hex}", threading.Event()

    def renew_lease() -> None:
        while not finished.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # the next beat tries again
                lock_path.write_text(uuid.uuid4().hex)

    def read_lease(lease: epath.Path) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return lease.read_text()
        return None

    lock_path.write_text(lock_path.name)
    heartbeat_thread = threading.Thread(target=renew_lease, daemon=True)
    heartbeat_thread.start()
    try:
        # Watching for a change needs no agreement between clocks.
        conflicting_leases = {
            other_path: read_lease(other_path)
            for other_path in lock_directory.iterdir()
            if other_path != lock_path and _is_conflicting_lock(other_path.name, job_name, host_index)
        }
        if conflicting_leases:
            time.sleep(3 * HEARTBEAT_SECONDS)
        for other_path, previous_content in conflicting_leases.items():
            if read_lease(other_path) not in (previous_content, None):
                raise _make_conflict_error(lock_directory)
            other_path.unlink(missing_ok=True)
        yield
    finally:
        finished.set()
        heartbeat_thread.join()
        lock_path.unlink(missing_ok=True)
