"""`gs://` paths, through a stand-in that cannot append and has no real directories."""

import io
import json
import sys
from typing import ClassVar

import fsspec
import numpy as np
import pytest
from etils import epath
from fsspec import AbstractFileSystem

from dotsjax import InputError
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.data import records
from dotsjax.data.dataset import PreparedDataset
from dotsjax.data.loader import Loader, LoaderPosition
from dotsjax.data.settings import DataSettings
from dotsjax.storage import lock
from dotsjax.training.metrics_writer import MetricsWriter


class Bucket(AbstractFileSystem):
    """Like gcsfs: names come back without the protocol, and a directory exists only while it holds an object."""

    protocol = ("gs", "gcs")
    store: ClassVar[dict[str, bytes]] = {}

    def ls(self, path, detail=True, **_):
        path, found = self._strip_protocol(path), {}
        for name, content in list(self.store.items()):
            if name == path or name.startswith(f"{path}/"):
                child = "/".join(name.split("/")[: path.count("/") + 2]) if name != path else name
                found[child] = {"name": child, "size": len(content), "type": "file" if child == name else "directory"}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values() if detail else found)

    def _open(self, path, mode="rb", **_):
        assert mode in ("rb", "wb"), "a bucket cannot append"
        if mode == "wb":
            return Upload(path)
        if path not in self.store:
            raise FileNotFoundError(path)
        return io.BytesIO(self.store[path])

    def cp_file(self, source, target, **_):
        self.store[self._strip_protocol(target)] = self.store[self._strip_protocol(source)]

    def _rm(self, path):
        if self.store.pop(path, None) is None:
            raise FileNotFoundError(path)


class Upload(io.BytesIO):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def close(self):
        if not self.closed:
            Bucket.store[self.path] = self.getvalue()
        super().close()


@pytest.fixture(autouse=True)
def bucket(monkeypatch):
    for protocol in Bucket.protocol:
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, protocol, Bucket)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    yield fsspec.filesystem("gs")
    Bucket.store.clear()


def test_a_job_reads_writes_and_resumes_in_a_bucket(command, bucket, checkpoints, recordings):
    for file in checkpoints("flow").iterdir():
        bucket.pipe(f"gs://b/model/{file.name}", file.read_bytes())
    bucket.pipe("gs://b/data/in.wav", (recordings / "short.wav").read_bytes())
    bucket.pipe("gs://b/data/rows.csv", b"id,source_audio,instruction\none,in.wav,a <del>b</del>\n")
    arguments = "batch", "gs://b/data/rows.csv", "--output-dir", "gs://b/out", "--model", "gs://b/model"
    options = "--max-generate-length", 9, "--use-xvector", "off"

    assert "1 made, 0 kept" in command(*arguments, *options)[1]
    assert json.loads(bucket.cat("gs://b/out/results.jsonl"))["status"] == "ok"
    assert bucket.cat("gs://b/out/audio/one.wav").startswith(b"RIFF")
    assert "0 made, 1 kept" in command(*arguments, *options)[1]
    assert not [name for name in bucket.find("gs://b/out") if "partial" in name or "locks" in name]

    bucket.pipe("gs://b/data/rows.csv", b"id,text\non?,a\n")
    assert "as a pattern" in command(*arguments)[1]


def test_a_live_lease_blocks_and_a_dead_one_does_not(bucket):
    directory = epath.Path("gs://b/out")
    bucket.pipe(dead_lease := f"gs://b/out/locks/killed.0.{'0' * 32}", b"its last renewal")
    bucket.pipe("gs://b/out/locks/notes.txt", b"the user's")
    with lock.acquire_lock(directory, "job", 0), lock.acquire_lock(directory, "job", 1):
        assert (bucket.exists(dead_lease), bucket.exists("gs://b/out/locks/notes.txt")) == (False, True)
        with pytest.raises(InputError, match="another job"), lock.acquire_lock(directory, "rival", 0):
            pass


def test_data_is_prepared_into_a_bucket_and_streamed_from_it(command, bucket, synthetic, tmp_path, monkeypatch):
    for file in (synthetic / "audio").iterdir():
        bucket.pipe(f"gs://b/audio/{file.name}", file.read_bytes())
    options = "--shard-rows", 32, "--held-out", 0.1, "--noise", "gs://b/audio/noise.wav", "--model", synthetic / "model"
    assert command("prepare", "gs://b/audio/rows.jsonl", "--output-dir", "gs://b/data", *options)[0] == 0

    def open_reader(path, local_reader=records.open_reader):
        """ArrayRecord has a client of its own for buckets, which the stand-in replaces too."""
        assert str(path).startswith("gs://")
        (copy := tmp_path / path.name).write_bytes(path.read_bytes())
        return local_reader(copy)

    def first_batch(source):
        checkpoint, settings = open_checkpoint(synthetic / "model"), DataSettings(row_patches=48, max_seconds=6)
        loader = Loader(PreparedDataset([source]), settings, checkpoint.config, checkpoint.tokenizer, 0)
        return next(loader.batches(LoaderPosition(), 4, range(4), threads=0))[0]

    expected = first_batch(synthetic / "prepared")
    monkeypatch.setattr(records, "open_reader", open_reader)
    np.testing.assert_equal(first_batch("gs://b/data"), expected)


def test_a_runs_log_grows_in_a_bucket_and_drops_the_steps_after_a_resume(bucket):
    for start, steps in ((0, (1, 2, 3)), (2, (3, 4))):
        log = MetricsWriter(epath.Path("gs://b/run"), start)
        for step in steps:
            log.write_metrics({"step": step, "loss": start})
        log.close()
    lines = map(json.loads, bucket.cat("gs://b/run/metrics.jsonl").splitlines())
    assert [(line["step"], line["loss"]) for line in lines] == [(1, 0), (2, 0), (3, 2), (4, 2)]
    assert bucket.ls("gs://b/run/tensorboard")
