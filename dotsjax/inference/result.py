"""The result of a request."""

import base64
import html
from dataclasses import dataclass, field
from typing import Literal

from dotsjax.audio.output import Destination, encode_audio, write_audio
from dotsjax.audio.waveform import Waveform
from dotsjax.errors import DotsError
from dotsjax.inference.requests import Request

StopReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, eq=False)
class Result:
    """The outcome of the request at `index`. A failed one has an `error` and no audio.

    `stop_reason` is "stop" if the model ended by itself and "length" if a limit ended it.
    """

    audio: Waveform = field(repr=False)
    sample_rate: int
    stop_reason: StopReason
    request: Request = field(repr=False)
    index: int = 0
    error: DotsError | None = None

    @property
    def status(self) -> Literal["ok", "failed"]:
        return "failed" if self.error else "ok"

    @property
    def duration(self) -> float:
        return len(self.audio) / self.sample_rate

    def save(self, path: Destination, subtype: str | None = None, *, format: str | None = None) -> None:
        """Write to a path or a binary file object, in `format` or else in that of its suffix.

        The default for a file object is WAV, which is 16-bit unless `subtype` is, say, "FLOAT".
        """
        if self.error:
            raise self.error
        write_audio(path, self.audio, self.sample_rate, subtype, format)

    def _repr_html_(self) -> str:
        """A player, for notebooks."""
        if self.error:
            return f"<pre>Failed: {html.escape(str(self.error))}</pre>"
        content = base64.b64encode(encode_audio(self.audio, self.sample_rate, "WAV", None)).decode()
        return f'<audio controls src="data:audio/wav;base64,{content}"></audio>'
