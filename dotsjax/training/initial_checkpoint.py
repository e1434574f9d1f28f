"""The model that a run starts from: a checkpoint as it is, a distilled one made plain, or a new core."""

import hashlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from dotsjax.checkpoint.base import Checkpoint, DerivedCheckpoint, read_json, write_config
from dotsjax.checkpoint.sizes import merged
from dotsjax.data.dataset import PreparedDataset
from dotsjax.data.mixture import ENHANCE
from dotsjax.errors import InputError
from dotsjax.model.config import ModelConfig
from dotsjax.model.dit import time_features
from dotsjax.model.network import Network, flatten_weights, map_weights
from dotsjax.storage.stored_fields import dump_stored_fields, make_schema
from dotsjax.text.joining import SPEAKER_TRANSFER_TAG
from dotsjax.text.vocabulary import write_vocabulary
from dotsjax.training.config import Scratch, TrainConfig
from dotsjax.training.weights import PREFIX, initialize_weight

_VOCABULARY_EXAMPLES = 1_000_000
_FLOW_MATCHING_OVERRIDES = {"meanflow": None, "sampling": None, "words": None, "most_words": None}
# Format version 1 of the text that a new model's identity hashes.
_BLOCK_KEYS = "num_layers", "hidden_size", "ffn_hidden_size", "num_heads"
_SCRATCH_SCHEMA = make_schema(
    "vocabulary",
    "speaker_encoder",
    lm=make_schema(*_BLOCK_KEYS, "num_key_value_heads"),
    semantic_encoder=make_schema(*_BLOCK_KEYS),
    dit=make_schema(*_BLOCK_KEYS),
)


def is_distilled(model: ModelConfig) -> bool:
    return model.meanflow.enabled or model.sampling is not None


def get_config_overrides(scratch: Scratch | None) -> dict[str, Any]:
    """How the trained model's config differs from its checkpoint's. It does plain flow matching, for any words."""
    if scratch is None:
        return _FLOW_MATCHING_OVERRIDES
    sections = {"PatchEncoder": scratch.semantic_encoder, "DiT": scratch.dit}
    overrides: dict[str, Any] = {key: sizes.model_dump() for key, sizes in sections.items() if sizes}
    overrides["llm"] = {"vocab_size": scratch.vocabulary, "bos_token_id": None, "eos_token_id": None}
    if lm := scratch.lm:
        overrides["llm"] |= {
            "num_hidden_layers": lm.num_layers,
            "hidden_size": lm.hidden_size,
            "intermediate_size": lm.ffn_hidden_size,
            "num_attention_heads": lm.num_heads,
            "num_key_value_heads": lm.num_key_value_heads,
            "head_dim": lm.hidden_size // lm.num_heads,
            "layer_types": None,
        }
    return _FLOW_MATCHING_OVERRIDES | overrides | {"speaker_encoder": scratch.speaker_encoder}


def serialize_scratch(scratch: Scratch | None) -> str:
    def format_value(key: str, value: Any) -> str:
        if not isinstance(value, dict):
            return repr(value)
        label = {"scratch": "Scratch", "lm": "LmSizes"}.get(key, "BlockSizes")
        return f"{label}({', '.join(f'{name}={format_value(name, field)}' for name, field in value.items())})"

    return format_value("scratch", scratch and dump_stored_fields(scratch, _SCRATCH_SCHEMA))


def read_stored_config(checkpoint: Checkpoint) -> dict[str, Any]:
    lm = read_json(checkpoint.directory / "llm_config.json") | {"vocab_size": checkpoint.tokenizer.size}
    return read_json(checkpoint.directory / "config.json") | {"llm": lm}


def create_initial_checkpoint(
    source: Checkpoint, config: TrainConfig, dataset: PreparedDataset, directory: Path
) -> Checkpoint:
    """Writes its metadata files into `directory`."""
    scratch, size = config.model.scratch, merged(read_stored_config(source), get_config_overrides(config.model.scratch))
    origin = f"{source.get_model_digest()}{serialize_scratch(scratch)}{config.seed}{dataset.digest}"
    identity = hashlib.sha256(origin.encode()).hexdigest()
    if scratch is None:
        source.copy_metadata(directory)
        if not (is_distilled(source.config) or source.config.words):
            return source
        write_config(directory, size)
        return DerivedCheckpoint(directory, lambda name: _fold_duration_embedding(source, name), identity)
    if scratch.speaker_encoder and not source.config.speaker_encoder:
        raise InputError(f"{config.model.checkpoint} has no speaker encoder; set model.scratch.speaker_encoder=false")
    texts = [*dataset.iterate_texts(_VOCABULARY_EXAMPLES), ENHANCE.format(SPEAKER_TRANSFER_TAG)]
    size["llm"]["vocab_size"] = write_vocabulary(directory, texts, scratch.vocabulary)
    write_config(directory, size)
    shapes = flatten_weights(Network(ModelConfig.model_validate(size)))

    def read(name: str) -> np.ndarray:
        is_new = name.startswith(PREFIX) and not name.startswith(f"{PREFIX}latent_")
        return initialize_weight(name, shapes[name].shape, config.seed) if is_new else source.read(name)

    return DerivedCheckpoint(directory, read, identity)


def _fold_duration_embedding(source: Checkpoint, name: str) -> np.ndarray:
    """MeanFlow over a duration of zero is plain flow matching, and that duration's embedding is a constant."""
    embedder = Network(source.config).core.dit.duration_embedder if name.endswith("time_embedder.down.bias") else None
    if embedder is None:
        return source.read(name)
    embedder = map_weights(
        lambda weight_name, _: jnp.float32(source.read(f"{PREFIX}dit.duration_embedder.{weight_name}")), embedder
    )
    return source.read(name).astype(np.float32) + np.asarray(embedder(time_features(jnp.zeros(1))))[0]
