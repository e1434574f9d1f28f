"""The token sequences that the language model reads before it speaks."""

from dotsjax.text.tokenizer import AUDIO_END, AUDIO_SPAN, AUDIO_START, Tokenizer

LABELS = "[文本]", "[文本对应语音]", "[原文本]", "[原语音]", "[编辑指令]", "[编辑文本]", "[编辑后语音]"
_TEXT, _SPEECH, _SOURCE_TEXT, _SOURCE, _INSTRUCTION, _TARGET_TEXT, _TARGET = LABELS


def speech_prefix(tokenizer: Tokenizer, text: str, prompt_patches: int = 0) -> list[int]:
    """Everything before the first patch to generate; a prompt's patches open the audio."""
    return _texts(tokenizer, _TEXT, text, _SPEECH) + _audio(tokenizer, prompt_patches)


def edit_prefix(
    tokenizer: Tokenizer, source_text: str, source_patches: int, instruction: str, target_text: str
) -> list[int]:
    """Everything before the first patch of an edit's target."""
    return [
        *_texts(tokenizer, _SOURCE_TEXT, source_text, _SOURCE),
        *_audio(tokenizer, source_patches),
        tokenizer.special(AUDIO_END),
        *_texts(tokenizer, _INSTRUCTION, instruction, _TARGET_TEXT, target_text, _TARGET),
        *_audio(tokenizer, 0),
    ]


def _texts(tokenizer: Tokenizer, *texts: str) -> list[int]:
    # One at a time: in training no token spanned a label and its value.
    return [token for text in texts for token in tokenizer.encode(text)]


def _audio(tokenizer: Tokenizer, patches: int) -> list[int]:
    return [tokenizer.special(AUDIO_START)] + [tokenizer.special(AUDIO_SPAN)] * patches
