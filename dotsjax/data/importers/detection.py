"""Chooses the importer for a path."""

from dotsjax.data.importers.base import CorpusImporter
from dotsjax.data.importers.manifest import ManifestImporter
from dotsjax.data.importers.pair_parquet import PairParquetImporter
from dotsjax.errors import InputError
from dotsjax.storage.paths import PathLike, as_path, list_files_recursively


def open_importers(path: PathLike) -> list[CorpusImporter]:
    """A manifest, a Parquet file, or every Parquet file under a directory."""
    if as_path(path).is_dir():
        if files := sorted(file for file in list_files_recursively(as_path(path)) if file.suffix.lower() == ".parquet"):
            return [PairParquetImporter(file) for file in files]
        raise InputError(f"{path} is a directory with no .parquet file; name the manifest itself")
    return [PairParquetImporter(path) if as_path(path).suffix.lower() == ".parquet" else ManifestImporter(path)]
