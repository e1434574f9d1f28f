"""The parts of a page that shows edits before and after. It needs no other file and runs no script."""

import base64
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from dotsjax.audio.output import encode_audio
from dotsjax.audio.prepare import ZERO_CROSSINGS
from dotsjax.audio.resample import resample
from dotsjax.audio.waveform import Recording
from dotsjax.evaluation.spectrogram import spectrogram
from dotsjax.text.instruction import Instruction
from dotsjax.text.tags import POINT_TAGS, Tag

if TYPE_CHECKING:
    from dotsjax.analysis.pitch import Track

_MP3_RATES = (8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; media-src data:; \
style-src 'unsafe-inline'"><style>
body{font:15px/1.5 system-ui,sans-serif;margin:2em auto;padding:0 1em;max-width:74em;color:#1c2026;background:#fff}
table{border-collapse:collapse}td,th{padding:.1em 1.4em .1em 0;text-align:right;border-bottom:1px solid #e4e7eb}
td:first-child{text-align:left}small,figcaption{color:#555e69}summary{cursor:pointer}
article{border-top:1px solid #c9ced4;margin-top:1.5em;content-visibility:auto;contain-intrinsic-size:auto 24em}
h3,p,figcaption{overflow-wrap:anywhere}h3{margin:.7em 0 .2em;font-size:1em}p{margin:.3em 0}.said{font-size:1.15em}
.sides{display:grid;grid-template-columns:repeat(auto-fit,minmax(20em,1fr));gap:1em}figure{margin:0}
img{height:144px;display:block;outline:1px solid #c9ced4}audio{width:100%;height:2.2em;margin-top:.4em}
del{background:#ffdcdc}ins{background:#d3f5dc}mark{background:#e0eaff}
.tag,.ok,.bad,.unknown{font-size:.8em;border-radius:.3em;padding:.1em .4em;margin:0 .15em}
.tag{background:#2f55a4;color:#fff}.ok{background:#d3f5dc}.bad{background:#ffdcdc}.unknown{background:#e4e7eb}
</style>"""


class Side(NamedTuple):
    name: str
    recording: Recording
    remark: str = ""
    pitch: "Track | None" = None

    @property
    def seconds(self) -> float:
        return len(self.recording.samples) / self.recording.sample_rate


def heading(title: str) -> str:
    return f"{_HEAD}<title>{escape(title)}</title><h1>{escape(title)}</h1>"


def card(title: str, kind: str, instruction: Instruction, note: str, sides: Sequence[Side], error: str | None) -> str:
    """Only `note` is HTML. The sides have one time scale."""
    longest = max((side.seconds for side in sides), default=1)
    failure = "" if error is None else f"<p><span class=bad>failed</span> {escape(error)}</p>"
    return (
        f"<article><h3>{escape(title)} <small>{escape(kind)}</small></h3>"
        f"<p class=said>{instruction.rewritten(escape, _ends)}</p><p>{note}</p>"
        f"<div class=sides>{''.join(_figure(side, longest) for side in sides)}{failure}</div></article>"
    )


def _ends(tag: Tag) -> tuple[str, str]:
    if tag.name in ("ins", "del"):
        return f"<{tag.name}>", f"</{tag.name}>"
    if tag.name == "sub":
        return "<del>", f"</del> <ins>{escape(tag.attributes['targ'])}</ins>"
    label = f"<span class=tag>{escape(' '.join([tag.name, *tag.attributes.values()]))}</span>"
    return (label, "") if tag.name in POINT_TAGS else (f"<mark>{label}", "</mark>")


def _figure(side: Side, longest: float) -> str:
    samples, rate = side.recording
    if rate not in _MP3_RATES:
        samples, rate = Recording(resample(samples, rate, 24_000, ZERO_CROSSINGS), 24_000)
    image, sound = spectrogram(side.recording, side.pitch), encode_audio(samples.clip(-1, 1), rate, "MP3", None)
    return (
        f'<figure><img alt="spectrogram" style="width:{100 * side.seconds / longest:.1f}%" loading=lazy '
        f'src="{_embedded("image/jpeg", image)}"><audio controls preload=none src="{_embedded("audio/mpeg", sound)}">'
        f"</audio><figcaption>{side.name}, {side.seconds:.2f} s{escape(side.remark)}</figcaption></figure>"
    )


def _embedded(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
