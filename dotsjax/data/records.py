"""The prepared format. A shard is an ArrayRecord file of encoded recordings and a Parquet index of its examples."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from array_record.python import array_record_module
from etils import epath

from dotsjax.codec.encoder import EncodedAudio
from dotsjax.errors import InputError
from dotsjax.text.instruction import Instruction
from dotsjax.text.sequence import edit_prefix, speech_prefix
from dotsjax.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
SUMMARY = "prepared.json"
SPEECH = "tts"  # the family of plain utterances
TEXT_COLUMNS = "instruction", "source_text", "target_text"  # in the order of `ExampleTexts`
_ARRAY_NAMES = "posterior", "speaker"  # in the order of `EncodedAudio`

INDEX = pa.schema(
    {
        "id": pa.string(),
        "family": pa.string(),
        "split": pa.string(),
        "instruction": pa.string(),
        "source_text": pa.string(),
        "target_text": pa.string(),
        # The clean recording's record, then one for each noise. An utterance has no source.
        "source_records": pa.list_(pa.int32()),
        "target_records": pa.list_(pa.int32()),
        "source_patches": pa.int32(),
        "target_patches": pa.int32(),
        "text_tokens": pa.int32(),
    }
)


class ExampleTexts(NamedTuple):
    """What the LM reads. An utterance has only a target text."""

    instruction: str
    source_text: str
    target_text: str

    @classmethod
    def of(cls, instruction: Instruction, source_text: str = "", target_text: str = "") -> Self:
        texts = cls(
            instruction.model_text, source_text or instruction.source_text, target_text or instruction.target_text
        )
        if not all(texts):
            raise InputError("the instruction leaves no words in one of the transcripts")
        return texts

    def prefix(self, tokenizer: Tokenizer, source_patches: int = 0) -> list[int]:
        if not self.instruction:
            return speech_prefix(tokenizer, self.target_text)
        return edit_prefix(tokenizer, self.source_text, source_patches, self.instruction, self.target_text)


class ShardFiles(NamedTuple):
    records: epath.Path
    index: epath.Path
    summary: epath.Path  # written last: it marks the shard as done

    @classmethod
    def of(cls, directory: epath.Path, number: int) -> Self:
        return cls(*(directory / "shards" / f"{number:06}.{kind}" for kind in ("array_record", "parquet", "json")))

    def get_data_files(self) -> tuple[epath.Path, epath.Path]:
        return self.records, self.index


def index_bytes(examples: Sequence[Mapping[str, Any]]) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(examples), INDEX), buffer, compression="zstd", write_page_checksum=True)
    return buffer.getvalue()


def read_index(path: epath.Path) -> pa.Table | None:
    """None if it is lost or damaged. Other failures raise: hosts that disagreed on an index would plan differently."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        return pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(use_threads=False)
    except (pa.ArrowException, OSError):
        return None


def record_bytes(encoded: EncodedAudio) -> bytes:
    arrays = {
        name: np.ascontiguousarray(array)
        for name, array in zip(_ARRAY_NAMES, encoded, strict=True)
        if array is not None
    }
    return safetensors.numpy.save(arrays)


def open_writer(path: os.PathLike[str]) -> Any:
    return array_record_module.ArrayRecordWriter(os.fspath(path), "group_size:1,uncompressed")


def open_reader(path: epath.Path) -> Any:
    options = "readahead_buffer_size:0,max_parallelism:0"
    return array_record_module.ArrayRecordReader(os.fspath(path), options, file_reader_buffer_size=1 << 16)


def read_record(reader: Any, number: int) -> EncodedAudio:
    """Raises `RuntimeError` if the file is missing or the record's checksum is wrong."""
    is_there = reader.ok() and number < reader.num_records()
    if not (content := reader.read([number])[0] if is_there else b"") or not reader.ok():
        raise RuntimeError("it is missing or damaged")
    return EncodedAudio(*map(safetensors.numpy.load(content).get, _ARRAY_NAMES))
