"""Names that the command line needs before anything heavy is imported."""

from pathlib import Path
from typing import Literal

Precision = Literal["float32", "bfloat16"]

DEFAULT_MODEL = "dots-studio/dots.tts.edit"
NANO = "nano"  # the bundled demonstration
BUNDLED = Path(__file__).with_name("bundled")
PRECISIONS: dict[str, Precision] = {"float32": "float32", "fp32": "float32", "bfloat16": "bfloat16", "bf16": "bfloat16"}
ATTENTIONS = ("paged", "plain")

PAIR_FAMILIES = ("pause", "prosody", "text", "emotion", "mixed")
PAIRS_FILE = "pairs.jsonl"
BENCH_CASES = "cases.jsonl"  # what scoring needs of a doteBench manifest
PAGE_CASES = 500  # about 100 MB of page

RECOGNIZER = "openai/whisper-large-v3-turbo"
ALIGNERS = {"en": "facebook/wav2vec2-large-960h-lv60-self", "zh": "jonatasgrosman/wav2vec2-large-xlsr-53-chinese-zh-cn"}
SPEAKER_ENCODER = "microsoft/wavlm-base-plus-sv"
