"""The libraries of the `eval` extra."""

import importlib.util

from dotsjax.errors import DotsError

SIGNAL_MODULES = ("parselmouth", "jiwer")
MODEL_MODULES = ("torch", "transformers")


def require_modules(*modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise DotsError(f'this needs {", ".join(missing)}; in the dotsjax checkout, run: pip install ".[eval]"')
