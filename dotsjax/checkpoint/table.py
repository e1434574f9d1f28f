"""Where each of our tensors lives in a PyTorch checkpoint. Import and export both read this one table."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dotsjax.checkpoint.layouts import (
    Flattened,
    FusedHeads,
    Kernel,
    Layout,
    Pair,
    Polyphase,
    Shape,
    WeightNormed,
    Windowed,
)
from dotsjax.model.config import ModelConfig
from dotsjax.model.network import Network, flatten_weights
from dotsjax.model.semantic_encoder import FRAMES_PER_TOKEN

CORE_FILE, VAE_FILE, SPEAKER_FILE = "model.safetensors", "vocoder.safetensors", "speaker_encoder.safetensors"
STATS_FILE = "latent_stats.pt"
_FILES = {"core": CORE_FILE, "encoder": VAE_FILE, "decoder": VAE_FILE, "speaker": SPEAKER_FILE}

# Our name is rewritten by every rule that matches its start, in order. In a pattern `#` captures an index.
# In a replacement `{a,b}` stands for several tensors and `@` for each layer of a stacked one.
Rename = tuple[str, str | Callable[..., str]]


def _renames(config: ModelConfig) -> list[Rename]:
    branches, last_encoder_conv = len(config.vae.resblock_kernel_sizes), 2 + 3 * len(config.vae.downsample_rates)
    lm, semantic, dit = "llm.model.layers.@.", "patch_encoder.encoder.layers.@.", "velocity_field_predictor.blocks.@."
    either = f"({semantic}|{dit})"

    def decoder_conv(block: str, index: int) -> str:
        return f"{block}convs{index % 2 + 1}.{index // 2}" if config.vae.resblock == "1" else f"{block}convs.{index}"

    return [
        ("core.latent_(mean|var)", r"\1"),
        ("core.stop_head.up", "eos_proj.0"),
        ("core.stop_head.down", "eos_proj.2"),
        # Language model
        ("core.lm.embedding", "llm.model.embed_tokens.weight"),
        ("core.lm.head", "llm.lm_head.weight"),
        ("core.lm.norm", "llm.model.norm"),
        ("core.lm.transformer.layers.", lm),
        (f"({lm})attention_norm", r"\1input_layernorm"),
        (f"({lm})ffn_norm", r"\1post_attention_layernorm"),
        (f"({lm})qkv", r"\1self_attn.{q,k,v}_proj"),
        (f"({lm})out", r"\1self_attn.o_proj"),
        (f"({lm})up", r"\1mlp.{gate,up}_proj"),
        (f"({lm})down", r"\1mlp.down_proj"),
        # Semantic encoder and DiT
        ("core.semantic_encoder.downsample", "patch_encoder.ds_proj"),
        ("core.semantic_encoder.(in|out)put", r"patch_encoder.\1_proj"),
        ("core.semantic_encoder.transformer.layers.", semantic),
        ("core.dit.state_projection", "hidden_proj"),
        ("core.dit.clean_projection", "latent_proj"),
        ("core.dit.noisy_projection", "coordinate_proj"),
        ("core.dit.speaker_projection", "xvec_proj.0"),
        ("core.dit.speaker_norm", "xvec_proj.1"),
        ("core.dit.(time|duration)_embedder.up", r"velocity_field_predictor.\1_embedder.mlp.0"),
        ("core.dit.(time|duration)_embedder.down", r"velocity_field_predictor.\1_embedder.mlp.2"),
        ("core.dit.input", "velocity_field_predictor.input_layer"),
        ("core.dit.output_modulation", "velocity_field_predictor.output_layer.adaLN_modulation.1"),
        ("core.dit.output", "velocity_field_predictor.output_layer.linear"),
        ("core.dit.transformer.layers.", dit),
        (f"{either}attention_norm", r"\1attn_norm"),
        (f"{either}([qk]_norm)", r"\1attn.\2"),
        (f"{either}qkv", r"\1attn.{q,k,v}_proj"),
        (f"{either}out", r"\1attn.o_proj"),
        (f"{either}up", r"\1ffn.fc1"),
        (f"{either}down", r"\1ffn.fc2"),
        (f"{either}modulation", r"\1adaLN_modulation.1"),
        # AudioVAE
        ("(enc|dec)oder.recurrence.input", r"\1_mi_layer.0"),
        ("(enc|dec)oder.recurrence.lstm.#.input.(weight|bias)", r"\1_mi_layer.1.lstm.\3_ih_l\2"),
        ("(enc|dec)oder.recurrence.lstm.#.recurrent.(weight|bias)", r"\1_mi_layer.1.lstm.\3_hh_l\2"),
        ("(enc|dec)oder.recurrence.output", r"\1_mi_layer.2"),
        ("encoder.posterior", "pre_proj"),
        ("encoder.input", "audio_encoder.generator.0.layer"),
        ("encoder.stages.#.downsample", lambda i: f"audio_encoder.generator.{2 + 3 * i}.layer"),
        ("encoder.stages.#.residuals.#.dilated", lambda i, j: f"audio_encoder.generator.{3 + 3 * i}.layers.{j}.2"),
        ("encoder.stages.#.residuals.#.plain", lambda i, j: f"audio_encoder.generator.{3 + 3 * i}.layers.{j}.5"),
        ("encoder.output", f"audio_encoder.generator.{last_encoder_conv}.layer"),
        ("(audio_encoder.*)weight", r"\1weight_{g,v}"),
        ("decoder.projection", "post_proj"),
        ("decoder.input", "decoder.conv_pre"),
        ("decoder.output", "decoder.conv_post"),
        ("decoder.snake", "decoder.activation_post"),
        ("decoder.stages.#.upsample", r"decoder.ups.\1.0"),
        ("decoder.stages.#.branches.#", lambda i, j: f"decoder.resblocks.{i * branches + j}"),
        ("(decoder.*)convs.#", decoder_conv),
        ("(decoder.*)snakes", r"\1activations"),
        ("(decoder.*)(alpha|beta)", r"\1act.\2"),
        ("(decoder.*)up_filter", r"\1upsample.filter"),
        ("(decoder.*)down_filter", r"\1downsample.lowpass.filter"),
        # CAM++
        ("speaker.resampler", "resample.kernel"),
        ("speaker.residuals.#", lambda i: f"model.head.layer{i // 2 + 1}.{i % 2}"),
        ("speaker.conv", "model.head.conv"),
        ("(model.head.*)conv#.norm", r"\1bn\2"),
        ("(model.head.*shortcut).weight", r"\1.0.weight"),
        ("(model.head.*shortcut).norm", r"\1.1"),
        ("speaker.tdnn_norm", "model.xvector.tdnn.nonlinear.batchnorm"),
        ("speaker.tdnn", "model.xvector.tdnn.linear"),
        ("speaker.blocks.#.dense.#", lambda i, j: f"model.xvector.block{i + 1}.tdnnd{j + 1}"),
        (r"(.*tdnnd\d+).bottleneck.norm", r"\1.nonlinear1.batchnorm"),
        (r"(.*tdnnd\d+).bottleneck.linear", r"\1.linear1"),
        (r"(.*tdnnd\d+).norm", r"\1.nonlinear2.batchnorm"),
        (r"(.*tdnnd\d+).local", r"\1.cam_layer.linear_local"),
        (r"(.*tdnnd\d+).squeeze", r"\1.cam_layer.linear1"),
        (r"(.*tdnnd\d+).excite", r"\1.cam_layer.linear2"),
        ("speaker.blocks.#.transit", lambda i: f"model.xvector.transit{i + 1}"),
        (r"(.*transit\d).norm", r"\1.nonlinear.batchnorm"),
        ("speaker.norm", "model.xvector.out_nonlinear.batchnorm"),
        ("speaker.output_norm", "model.xvector.dense.nonlinear.batchnorm"),
        ("speaker.output", "model.xvector.dense.linear"),
    ]


# By our name; the first match wins.
_LAYOUTS: list[tuple[str, Layout]] = [
    (r"core\..*\.qkv\..*", FusedHeads()),
    (r"core\.lm\..*\.up\.weight", Pair()),
    (r"core\..*modulation\..*", Flattened()),
    (r"core\.semantic_encoder\.downsample\.weight", Windowed(FRAMES_PER_TOKEN)),
    (r"core\..*|.*\.recurrence\..*|.*norm\.weight", Layout()),
    (r"(encoder\.posterior|decoder\.projection|speaker.*\.(linear|squeeze|excite|output))\.weight", Windowed()),
    (r"encoder\..*\.weight", WeightNormed()),
    (r"decoder\..*\.upsample\.weight", Polyphase()),
    (r".*(\.weight|_filter)", Kernel()),
    (r".*", Layout()),
]


@dataclass(frozen=True)
class Entry:
    """One of our tensors. `sources` has a list of PyTorch names for each layer, or one list if it is not stacked."""

    shape: Shape
    file: str
    sources: list[list[str]]
    layout: Layout
    stacked: bool

    @property
    def layer_shape(self) -> Shape:
        return self.shape[1:] if self.stacked else self.shape

    def source_shapes(self) -> Iterator[tuple[str, Shape]]:
        for names in self.sources:
            yield from zip(names, self.layout.shapes(self.layer_shape), strict=True)


def conversion_table(config: ModelConfig) -> dict[str, Entry]:
    """An entry for every weight of the shape-only model."""
    renames = [(re.compile(pattern.replace("#", r"(\d+)")), to) for pattern, to in _renames(config)]
    table = {}
    for name, weight in flatten_weights(Network(config)).items():
        theirs = name
        for pattern, to in renames:
            if match := pattern.match(theirs):
                groups = (int(group) if group.isdigit() else group for group in match.groups())
                theirs = (to(*groups) if callable(to) else match.expand(to)) + theirs[match.end() :]
        several = re.fullmatch(r"(.*)\{(.*)\}(.*)", theirs)
        names = [several[1] + choice + several[3] for choice in several[2].split(",")] if several else [theirs]
        stacked = "@" in theirs
        sources = [[n.replace("@", str(layer)) for n in names] for layer in range(weight.shape[0] if stacked else 1)]
        file = STATS_FILE if name.startswith("core.latent_") else _FILES[name.partition(".")[0]]
        layout = next(layout for pattern, layout in _LAYOUTS if re.fullmatch(pattern, name))
        table[name] = Entry(weight.shape, file, sources, layout, stacked)
    return table


def is_spare(file: str, name: str) -> bool:
    """Whether a PyTorch tensor is one that no computation reads, which conversion only carries along."""
    if file == SPEAKER_FILE:
        return name.endswith(".num_batches_tracked")
    return file == CORE_FILE and name == "input_mask_embedding"
