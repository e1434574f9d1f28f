"""The training configs that ship with the package."""

import os
import re

from dotsjax.constants import BUNDLED
from dotsjax.errors import InputError, format_suggestion
from dotsjax.storage.paths import PathLike, as_path

# A wheel holds a copy of the checkout's configs/.
_PRESET_DIRECTORY = BUNDLED / "configs" if (BUNDLED / "configs").is_dir() else BUNDLED.parents[1] / "configs"


def locate_config(name: PathLike, directory: PathLike | None = None) -> PathLike:
    """The file `name`, relative to `directory`. If there is none, `lora` or `configs/lora.yaml` is that preset."""
    path = as_path(name) if directory is None else as_path(directory) / name
    match = re.fullmatch(r"(\./)?(configs/)?(?P<preset>[\w-]+)(?P<suffix>\.yaml)?", os.fspath(name))
    if not match or (path.exists() and not path.is_dir()):
        return path
    presets = {file.stem: file for file in _PRESET_DIRECTORY.glob("*.yaml")}
    # A missing lora.yaml is more likely the user's own file, in another directory, than the preset.
    if match["suffix"] and directory is None and "configs/" not in match[0]:
        return path
    if match["preset"] not in presets:
        raise InputError(f"{path} is neither a file nor a preset; {format_suggestion(match['preset'], presets)}")
    return presets[match["preset"]]
