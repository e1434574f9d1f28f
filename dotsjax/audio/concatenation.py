"""Finds the files inside a concatenation. Decoders trust the first header, and would silently stop after one file."""

import itertools
import re

_FILE_HEADERS = {
    b"RIFF": re.compile(rb"RIFF....WAVE", re.DOTALL),
    b"fLaC": re.compile(rb"fLaC[\x00\x80]\x00\x00\x22"),
    b"OggS": re.compile(rb"OggS\x00\x02.{21}.(\x01vorbis|OpusHead)", re.DOTALL),
}
_MP3_START = re.compile(rb"(?:TAG.{125})?(?=ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb])", re.DOTALL)
# An MP3's first frame may be a Xing header: flags, then the counts of frames and bytes that the flags announce.
_XING_HEADER = re.compile(rb"\x00*(?P<frame>\xff.{12,37}?)(?:Xing|Info)\x00\x00\x00(?P<flags>.)", re.DOTALL)
_MAX_MP3_FRAME_BYTES = 1441


def is_concatenable(head: bytes) -> bool:
    return head[:4] in _FILE_HEADERS or _MP3_START.match(head) is not None


def has_mp3_frame_count(content: bytes) -> bool:
    header = _match_xing_header(content, 0)
    return bool(header and header["flags"][0] & 1)


def split_files(content: bytes) -> list[bytes]:
    starts = [0]
    if header_pattern := _FILE_HEADERS.get(content[:4]):
        starts += [match.start() for match in header_pattern.finditer(content, 1)]
    else:
        while start := _find_next_mp3(content, starts[-1]):
            starts.append(start)
    return [content[start:end] for start, end in itertools.pairwise([*starts, len(content)])]


def _match_xing_header(content: bytes, offset: int) -> re.Match[bytes] | None:
    while content.startswith(b"ID3", offset):
        size_bytes = content[offset + 6 : offset + 10]  # seven bits in each
        offset += 10 + sum(byte << 7 * index for index, byte in enumerate(reversed(size_bytes)))
    return _XING_HEADER.match(content, offset)


def _find_next_mp3(content: bytes, offset: int) -> int | None:
    header = _match_xing_header(content, offset)
    if not header or header["flags"][0] & 3 != 3:
        return None
    end = header.start("frame") + int.from_bytes(content[header.end() + 4 : header.end() + 8])
    # Encoders disagree on whether the count includes the header's own frame.
    following = _MP3_START.match(content, end) if header.end() < end < len(content) - _MAX_MP3_FRAME_BYTES else None
    return following and following.end()
