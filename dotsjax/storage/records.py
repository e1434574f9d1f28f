"""Where `batch` and `pairs` keep the record of an item. `score` reads them too."""

import hashlib

from etils import epath


def get_batch_record_path(directory: epath.Path, item_id: str, version: str = "") -> epath.Path:
    return directory / "records" / f"{hashlib.sha256(item_id.encode()).hexdigest()[:32]}{version}.json"


def get_pair_record_path(directory: epath.Path, utterance_key: str) -> epath.Path:
    return directory / "records" / f"{utterance_key}.json"
