"""Reads an example's records and makes its random draws."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float32

from dotsjax.codec.encoder import EncodedAudio, sample_latents
from dotsjax.data.dataset import PreparedDataset
from dotsjax.data.mixture import ENHANCE, Example
from dotsjax.data.records import TEXT_COLUMNS, ExampleTexts
from dotsjax.data.rows import ExampleFeatures
from dotsjax.data.settings import DataSettings
from dotsjax.model.config import ModelConfig
from dotsjax.text.joining import join_instructions, join_transcripts
from dotsjax.text.tokenizer import AUDIO_END, AUDIO_SPAN, Tokenizer

_DRAWS = 1  # tells these seeds from a window's


@dataclass(frozen=True)
class FeatureReader:
    dataset: PreparedDataset
    settings: DataSettings
    config: ModelConfig
    tokenizer: Tokenizer
    seed: int
    dropout: bool

    def __call__(self, example: Example) -> ExampleFeatures | None:
        """None if a record is corrupt."""
        try:
            sources, targets = self._read_recordings(example)
        except RuntimeError:
            return None
        config, rng = self.config, np.random.default_rng([self.seed, example.example_index, _DRAWS])
        posterior = np.concatenate([recording.posterior for recording in sources + targets])  # type: ignore[misc]
        if len(posterior) != example.size.input_patch_count * config.patch_size:
            return None
        time, drop_condition, drop_speaker = rng.random(3)
        patch = config.patch_size, config.latent_dim
        latents = sample_latents(posterior, rng.standard_normal((len(posterior), config.latent_dim), np.float32))
        # As in generation, an edit's voice is its source's. Joined edits may hold several voices, and so get none.
        speaker = (sources or targets)[0].speaker if config.speaker_encoder and len(targets) == 1 else None
        if not (np.isfinite(latents).all() and (speaker is None or np.isfinite(speaker).all())):
            return None
        return make_features(
            self.tokenizer,
            _build_texts(example),
            latents.reshape(-1, *patch),
            noise=rng.standard_normal((example.size.target_patch_count, *patch), np.float32),
            time=time**self.settings.time_power,
            speaker=None if self.dropout and drop_speaker < self.settings.speaker_dropout else speaker,
            conditioned=not (self.dropout and drop_condition < self.settings.condition_dropout),
            cross_entropy=self.settings.cross_entropy,
        )

    def _read_recordings(self, example: Example) -> tuple[list[EncodedAudio], list[EncodedAudio]]:
        sources, targets = [], []
        for entry in example.entries:
            # Each epoch moves a pair on to its next noise.
            noisy = 0 if example.noise == "clean" else 1 + (entry.row + entry.epoch) % entry.variants
            if entry.source_patches:
                sources.append(self.dataset.read_recording(entry, "source", noisy))
            targets.append(self.dataset.read_recording(entry, "target", noisy if example.noise == "background" else 0))
        return sources, targets


def _build_texts(example: Example) -> ExampleTexts:
    instructions, sources, targets = ([entry.get_field(name) for entry in example.entries] for name in TEXT_COLUMNS)
    if len(example.entries) == 1:
        texts = ExampleTexts(instructions[0], sources[0], targets[0])
    else:
        texts = ExampleTexts(join_instructions(instructions), join_transcripts(sources), join_transcripts(targets))
    return texts._replace(instruction=ENHANCE.format(texts.instruction)) if example.noise == "enhance" else texts


def make_features(
    tokenizer: Tokenizer,
    texts: ExampleTexts,
    patches: Float32[np.ndarray, "patches frames latent"],
    *,
    noise: Float32[np.ndarray, "targets frames latent"],
    time: float,
    speaker: Float32[np.ndarray, "speaker"] | None,
    conditioned: bool = True,
    cross_entropy: str = "none",
) -> ExampleFeatures:
    """The last of `patches`, as many as `noise` has, are the target."""
    span = tokenizer.special(AUDIO_SPAN)
    sequence = texts.prefix(tokenizer, len(patches) - len(noise)) + [span] * len(noise)
    tokens, next_tokens = (
        np.array(sequence, np.int32),
        np.array([*sequence[1:], tokenizer.special(AUDIO_END)], np.int32),
    )
    labels = np.where((next_tokens != span) & (cross_entropy == "text"), next_tokens, -1)
    labels[-1] = -1 if cross_entropy == "none" else next_tokens[-1]
    return ExampleFeatures(tokens, tokens == span, labels, patches, noise, time, speaker, conditioned)
