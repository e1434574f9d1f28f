"""The check that a command overwrites, moves and deletes only the files that it created."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from etils import epath

from dotsjax.errors import InputError
from dotsjax.storage.paths import PathLike, is_occupied

ANY_CONTENT = ""
_SIGNATURE_BYTES = 1 << 20


def make_key_signature(*keys: str) -> str:
    """A signature of JSON text that has all of `keys`."""
    return r"\A" + "".join(f'(?=.*?"{key}":)' for key in keys)


def make_ownership_error(path: PathLike, command: str = "") -> InputError:
    writer = f"dotsjax {command}".rstrip()
    return InputError(f"{path} was not written by {writer}, or is damaged; move it, or choose another output directory")


@dataclass(frozen=True)
class OutputLayout:
    """The paths that `command` writes in its output directory, each with a signature: a regex for its content.

    A marker, which the command writes first, is owned if it has its signature. Any other path, given as a glob
    pattern, also needs an owned marker beside it, unless the layout has no markers.
    """

    command: str
    markers: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)

    def check_ownership(self, directory: epath.Path) -> None:
        """Raises `InputError` at the first path that the command would write and did not create."""
        if directory.exists() and not directory.is_dir():
            raise InputError(f"{directory} exists and is not a directory")
        # Listed before the markers, which another host may be writing at this moment.
        first_matches = {pattern: _find_first_match(directory, pattern) for pattern in self.files}
        markers = {path: signature for name, signature in self.markers.items() if is_occupied(path := directory / name)}
        for path, signature in markers.items():
            if not _has_signature(path, signature):
                raise make_ownership_error(path, self.command)
        for pattern, match in first_matches.items():
            if match and ((self.markers and not markers) or not _has_signature(match, self.files[pattern])):
                raise make_ownership_error(match, self.command)


def _find_first_match(directory: epath.Path, pattern: str) -> epath.Path | None:
    parent, name = (directory / pattern).parent, (directory / pattern).name
    if not re.search(r"[*?[]", name):
        return parent / name if is_occupied(parent / name) else None
    # Not `glob`, which would also expand the characters of `directory`.
    return next((child for child in parent.iterdir() if child.match(name)), None) if parent.is_dir() else None


def _has_signature(path: epath.Path, signature: str) -> bool:
    if signature == ANY_CONTENT:
        return True
    if not path.exists() or path.is_dir():
        return False
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_BYTES)
    return not head or re.search(signature.encode(), head, re.DOTALL) is not None  # type: ignore[call-overload]
