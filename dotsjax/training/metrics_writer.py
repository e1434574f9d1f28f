"""A run's `metrics.jsonl`, TensorBoard events and samples, which one host writes."""

import contextlib
import json
import math
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter

from dotsjax.errors import report_write_errors
from dotsjax.inference.result import Result
from dotsjax.storage.atomic import copy_atomically, write_atomically
from dotsjax.storage.paths import as_path, is_remote, list_files_recursively
from dotsjax.training.run_directory import METRICS

_UPLOAD_INTERVAL_SECONDS = 120


class MetricsWriter:
    """A bucket cannot append, so there the files grow in a local directory and are uploaded whole from time to time."""

    def __init__(self, run_directory: epath.Path, step: int) -> None:
        """What was logged after `step` belongs to steps that will be taken again, and is dropped."""
        self._run_directory, self._stack = run_directory, contextlib.ExitStack()
        self._local_directory = Path(
            self._stack.enter_context(tempfile.TemporaryDirectory()) if is_remote(run_directory) else run_directory
        )
        lines = (
            (run_directory / METRICS).read_bytes().splitlines(keepends=True)
            if (run_directory / METRICS).exists()
            else []
        )
        write_atomically(self._local_directory / METRICS, b"".join(line for line in lines if _parse_step(line) <= step))
        self._metrics_file = self._stack.enter_context((self._local_directory / METRICS).open("a", encoding="utf-8"))
        (self._local_directory / "tensorboard").mkdir(exist_ok=True)
        # Not `SummaryWriter`, whose thread dies on a full disk and then blocks the run. Event files are named by the
        # second, and a quick restart must not overwrite the last one.
        self._event_writer = RecordWriter(
            str(self._local_directory / f"tensorboard/events.out.tfevents.{int(time.time())}.{os.getpid()}")
        )
        self._stack.callback(self._event_writer.close)
        self._last_upload_time = time.monotonic()
        self._write_event(0, file_version="brain.Event:2")
        self._write_event(step + 1, session_log=SessionLog(status=SessionLog.START))  # hides the dropped steps

    def _write_event(self, step: int, **content: Any) -> None:
        self._event_writer.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        serializable = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in metrics.items()}
        with report_write_errors(self._local_directory / METRICS):
            print(json.dumps(serializable), file=self._metrics_file, flush=True)
            for key, value in serializable.items():
                if isinstance(value, int | float) and key not in ("step", "examples_checksum"):
                    self._write_event(
                        metrics["step"], summary=summary.scalar(key.replace("validation_", "validation/"), value)
                    )
            self._event_writer.flush()
        if time.monotonic() - self._last_upload_time > _UPLOAD_INTERVAL_SECONDS:
            self.flush()

    def write_sample(self, step: int, result: Result) -> None:
        result.save(self._run_directory / "samples" / f"{step}-{result.index}.wav")
        audio = summary.audio(f"samples/{result.index}", result.audio.clip(-1, 1), result.sample_rate)
        self._write_event(step, summary=audio)

    def flush(self) -> None:
        """Call before a checkpoint, so that no step before it can lack its line."""
        os.fsync(self._metrics_file.fileno())
        self._event_writer.flush()
        self._last_upload_time = time.monotonic()
        for file in list_files_recursively(as_path(self._local_directory)) if is_remote(self._run_directory) else ():
            copy_atomically(file, self._run_directory / file.relative_to(self._local_directory))

    def close(self) -> None:
        with report_write_errors(self._local_directory), self._stack:
            self.flush()


def _parse_step(line: bytes) -> float:
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except ValueError:  # truncated by a kill
        return math.inf
