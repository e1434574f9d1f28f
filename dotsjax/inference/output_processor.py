"""Assembles the engine's outputs for a request's segments into audio chunks and a result."""

import collections
from dataclasses import dataclass, field

import numpy as np

from dotsjax.audio.waveform import Waveform
from dotsjax.engine.engine import NON_FINITE_MESSAGE, EngineOutput
from dotsjax.errors import DotsError, GenerationError
from dotsjax.inference.result import StopReason


@dataclass
class _SegmentAudio:
    chunks: list[Waveform] = field(default_factory=list)
    is_finished: bool = False


class OutputProcessor:
    """Segments may be generated concurrently. Their audio is released in the order in which they were added."""

    def __init__(self) -> None:
        self.error: DotsError | None = None
        self.stop_reason: StopReason = "stop"
        self._released_chunks: list[Waveform] = []
        self._segments: collections.OrderedDict[str, _SegmentAudio] = collections.OrderedDict()

    @property
    def unfinished_ids(self) -> list[str]:
        return list(self._segments)

    def add_segment(self, request_id: str) -> None:
        self._segments[request_id] = _SegmentAudio()

    def set_error(self, error: DotsError, stop_reason: StopReason = "error") -> None:
        if self.error is None:
            self.error, self.stop_reason = error, stop_reason

    def process_output(self, output: EngineOutput) -> list[Waveform]:
        """The chunks that now follow those that were returned before."""
        if output.error:
            self.set_error(output.error, "length" if output.stop_reason == "length" else "error")
        elif not np.isfinite(output.audio).all():
            self.set_error(GenerationError(NON_FINITE_MESSAGE))
        elif output.stop_reason == "length":
            self.stop_reason = "length"
        if self.error:
            return []
        segment, chunks = self._segments[output.request_id], list[Waveform]()
        segment.chunks += [output.audio] if len(output.audio) else []
        segment.is_finished = output.stop_reason is not None
        for request_id, segment in list(self._segments.items()):
            chunks, segment.chunks = chunks + segment.chunks, []
            if not segment.is_finished:
                break
            del self._segments[request_id]
        self._released_chunks += chunks
        return chunks

    def concatenate_audio(self) -> Waveform:
        return np.concatenate([np.zeros(0, np.float32), *([] if self.error else self._released_chunks)])
