"""The recordings that `--noise` names."""

import collections
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import soundfile

from dotsjax.audio.decoding import AUDIO_SUFFIXES
from dotsjax.audio.excerpts import read_excerpt
from dotsjax.errors import InputError
from dotsjax.jobs.manifest import ManifestFile
from dotsjax.storage.paths import PathLike, as_path, list_files_recursively


def list_noise_files(path: PathLike) -> list[str]:
    """The recordings under a directory, or in a manifest's `audio` column."""
    if as_path(path).is_dir():
        # macOS leaves a ._ file of metadata beside each file that it copies.
        candidates = (file for file in list_files_recursively(as_path(path)) if not file.name.startswith("._"))
        files = sorted(os.fspath(file) for file in candidates if file.suffix.lower() in AUDIO_SUFFIXES)
    elif as_path(path).suffix.lower() in AUDIO_SUFFIXES:
        files = [os.fspath(path)]
    else:
        manifest = ManifestFile(path, "audio")
        files = [manifest.locate(row.text("audio")) for row in manifest.rows()]
    if not files:
        raise InputError(f"{path} holds no noise recordings")
    with ThreadPoolExecutor(16) as executor:  # now, so that a bad file does not end the job hours in
        collections.deque(executor.map(lambda file: read_excerpt(file, 0.01, 0), files), maxlen=0)
    return files


def hash_noise_names(files: Sequence[str]) -> str | None:
    return hashlib.sha256(ascii([as_path(file).name for file in files]).encode()).hexdigest() if files else None


def select_recorded_noise(files: Sequence[str], recorded_digest: str | None) -> Sequence[str]:
    """A directory that the first release began goes on with the files that it took: those named after a format."""
    formats = soundfile.available_formats()
    subset = [file for file in files if as_path(file).suffix[1:].upper() in formats]
    return subset if subset and hash_noise_names(subset) == recorded_digest else files
