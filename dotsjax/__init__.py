"""The dots.tts.edit speech editor and dots.tts, on JAX and Flax."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dotsjax.checkpoint.convert import convert, export
    from dotsjax.errors import CheckpointError, DotsError, GenerationError, InputError
    from dotsjax.inference.model import Model, load
    from dotsjax.inference.requests import Edit, Speak
    from dotsjax.inference.result import Result
    from dotsjax.text.instruction import Instruction

# Read when JAX is imported. While compiling for a GPU, XLA warns of allocations that it only tried.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

__version__ = "0.2.0"
__all__ = [
    "CheckpointError",
    "DotsError",
    "Edit",
    "GenerationError",
    "InputError",
    "Instruction",
    "Model",
    "Result",
    "Speak",
    "convert",
    "export",
    "load",
]

# Lightest first: a name is imported on first use, so that parsing an instruction does not wait for JAX.
_EXPORTING_MODULES = (
    "errors",
    "text.instruction",
    "inference.requests",
    "inference.result",
    "inference.model",
    "checkpoint.convert",
)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dotsjax' has no attribute {name!r}")
    modules = (importlib.import_module(f"dotsjax.{module_name}") for module_name in _EXPORTING_MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
