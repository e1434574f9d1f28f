"""Cuts an instruction into runs of text, each with the tags that enclose it."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from html.entities import html5

from dotsjax.errors import format_suggestion
from dotsjax.text.tags import GRAMMAR, POINT_TAGS, Tag, instruction_error

MAX_DEPTH = 16

_TOKEN = re.compile(r"<[^<>]*>|[<>]|[^<>]+")
_NAME = re.compile(r"\s*+(/?)\s*+([A-Za-z_][\w-]*+)(?=[\s,]|$)")
_ATTRIBUTE = re.compile(r"""[\s,]++([\w-]++)\s*+=\s*+("[^"]*+"|'[^']*+'|[^\s"',]++)""")
_ENTITY = re.compile(r"&(?:#[0-9]{1,8}|#[xX][0-9a-fA-F]{1,8}|(?P<name>\w+));")


@dataclass(frozen=True)
class Run:
    """Text with its entities decoded, or the place where `opens` stands. `within` is outermost first."""

    text: str
    within: tuple[Tag, ...]
    opens: Tag | None = None


def scan(instruction: str) -> Iterator[Run]:
    """Yield the runs in order, raising `InputError` at the first fault."""
    within: tuple[Tag, ...] = ()
    for token in _TOKEN.finditer(instruction):
        spelling, position = token.group(), token.start()
        if spelling in ("<", ">"):
            raise instruction_error(position, f"stray {spelling!r}; as text, write it {html.escape(spelling)}")
        if not spelling.startswith("<"):
            yield Run(_decode_entities(spelling), within)
            continue
        tag = _read_tag(spelling, position)
        if isinstance(tag, str):
            if not within or within[-1].name != tag:
                expected = f"<{within[-1].name}> must close first" if within else "no tag is open"
                raise instruction_error(position, f"unexpected </{tag}>: {expected}")
            within = within[:-1]
            continue
        yield Run("", within, tag)
        if tag.name not in POINT_TAGS:
            within += (tag,)
        if len(within) > MAX_DEPTH:
            raise instruction_error(position, f"tags are nested more than {MAX_DEPTH} deep")
    if within:
        raise instruction_error(within[-1].position, f"<{within[-1].name}> is never closed")


def _decode_entities(text: str) -> str:
    """Only complete entities: `html.unescape` alone would also find &reg in "&region"."""

    def decode_entity(match: re.Match[str]) -> str:
        return match[0] if match["name"] and f"{match['name']};" not in html5 else html.unescape(match[0])

    return _ENTITY.sub(decode_entity, text)


def _read_tag(spelling: str, position: int) -> Tag | str:
    """An opening tag, or the name in a closing one."""
    body = spelling[1:-1].rstrip()
    self_closing = body.endswith("/")
    body = body.removesuffix("/")
    head = _NAME.match(body)
    if not head or (head[1] and (self_closing or body[head.end() :])):
        raise instruction_error(position, f"malformed tag {spelling[:60]!r}")
    name = head[2].lower()
    if name not in GRAMMAR:
        raise instruction_error(position, f"unknown tag <{head[2]}>; {format_suggestion(name, GRAMMAR)}")
    if head[1]:
        return name
    if self_closing != (name in POINT_TAGS):
        form = f"<{name} .../>" if name in POINT_TAGS else f"<{name}>text</{name}>"
        raise instruction_error(position, f"<{name}> is written {form}")

    attributes: dict[str, str] = {}
    cursor = head.end()
    while match := _ATTRIBUTE.match(body, cursor):
        key, value, quoted = match[1].lower(), match[2], match[2][0] in "\"'"
        if key in attributes:
            raise instruction_error(position + match.start(1) + 1, f"<{name}> repeats the attribute {key!r}")
        if not quoted and name not in ("pitch", "rate"):
            raise instruction_error(position + match.start(2) + 1, f'{key} in <{name}> needs quotes: {key}="..."')
        attributes[key] = _decode_entities(value[1:-1]) if quoted else value
        cursor = match.end()
    if rest := body[cursor:].strip():
        raise instruction_error(position + body.index(rest, cursor) + 1, f"malformed attribute {rest[:60]!r}")
    return Tag(name, attributes, spelling, position)
