import contextlib
import json
import os
import subprocess
import sys
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import soundfile

from dotsjax.audio.synthetic import synthesize_test_audio
from tests import cases


def golden(name):
    return dict(np.load(cases.GOLDEN / f"{name}.npz"))


def write_manifest(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_results(directory):
    return [json.loads(line) for line in (directory / "results.jsonl").read_text().splitlines()]


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def saved_bytes(directory, step):
    """Every weight and optimiser moment of a saved step."""
    reader, trees = ocp.PyTreeCheckpointer(), []
    for path in (directory / "checkpoints" / str(step) / name for name in ("weights", "optimizer")):
        leaves = reader.metadata(path).item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), leaves)
        trees.append(reader.restore(path, restore_args=as_numpy))
    return [leaf.tobytes() for leaf in jax.tree.leaves(trees)]


def read_audio_directory(directory):
    return {path.stem: soundfile.read(path, dtype="float32")[0] for path in (directory / "audio").iterdir()}


def start_dotsjax(*arguments, devices=1):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-m", "dotsjax", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def snapshot_files(directory):
    """Every path under `directory`, with the content of each file."""
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def invert_bytes(path, byte_count=4096):
    """Damage the middle of a file, keeping its size. Zeroing would not change a range of zeros."""
    content = bytearray(path.read_bytes())
    start = max(0, (len(content) - byte_count) // 2)
    content[start : start + byte_count] = bytes(byte ^ 0xFF for byte in content[start : start + byte_count])
    path.write_bytes(content)
    return path


def find_largest_file(directory):
    return max((path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def make_recording(seconds, seed=0):
    return synthesize_test_audio(seconds, 16_000, seed), 16_000


@contextlib.contextmanager
def record_compilations():
    """A list of JAX's tracing, lowering and compilation events, from any thread."""
    events = []

    def record_event(event, *_, **__):
        events.extend([event] if "compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
