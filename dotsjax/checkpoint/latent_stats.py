"""`latent_stats.pt`, read and written without PyTorch. It is a pickle, so only plain arrays may come out of it."""

import codecs
import collections
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from dotsjax.errors import CheckpointError, format_error

_STORAGES: dict[str, Any] = {
    "Float": "f4",
    "Double": "f8",
    "Half": "f2",
    "BFloat16": ml_dtypes.bfloat16,
    "Long": "i8",
    "Int": "i4",
}
_NUMPY = {"_reconstruct": lambda *_: np.empty(0), "scalar": lambda dtype, content: np.frombuffer(content, dtype)[0]}


def _number_dtype(code: str, *_: Any) -> np.dtype:
    if code not in ("f2", "f4", "f8", "i4", "i8"):
        raise pickle.UnpicklingError(f"arrays of type {code!r} are not allowed")
    return np.dtype(code, copy=True)


def _tensor(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> np.ndarray:
    # By index, so that a bad stride is an error and not a read outside the buffer.
    return storage[offset + np.tensordot(strides, np.indices(shape), 1)]


_ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): _number_dtype,
    **{(f"numpy.{core}.multiarray", name): call for core in ("core", "_core") for name, call in _NUMPY.items()},
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    **{("torch", f"{kind}Storage"): np.dtype(dtype) for kind, dtype in _STORAGES.items()},
}


class _ArrayUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._root = archive, archive.namelist()[0].partition("/")[0]
        super().__init__(io.BytesIO(archive.read(f"{self._root}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
        return _ALLOWED[module, name]

    def persistent_load(self, identifier: Any) -> np.ndarray:
        _, dtype, key, *_ = identifier
        return np.frombuffer(self._archive.read(f"{self._root}/data/{key}"), dtype)


def read_stats(path: Path) -> dict[str, np.ndarray]:
    """`mean` and `var` as float32 vectors."""
    try:
        with zipfile.ZipFile(path) as archive:
            stored = _ArrayUnpickler(archive).load()
        stats = {name: np.array(stored[name], np.float32).reshape(-1) for name in ("mean", "var")}
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(f"cannot read {path}: {format_error(error)}") from error
    if not (all(np.isfinite(values).all() for values in stats.values()) and (stats["var"] > 0).all()):
        raise CheckpointError(f"{path} must hold finite means and positive variances")
    return stats


def write_stats(path: Path, stats: dict[str, np.ndarray]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"data.pkl": pickle.dumps(stats, 2), "byteorder": b"little", "version": b"3\n"}.items():
            archive.writestr(zipfile.ZipInfo(f"latent_stats/{name}"), content)
