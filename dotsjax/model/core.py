"""The trainable part of the model: everything between VAE latents in and VAE latents out."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dotsjax.model.config import ModelConfig
from dotsjax.model.dit import DiT
from dotsjax.model.layers import PrecisionPolicy, SiluMlp, constant
from dotsjax.model.lm import LanguageModel
from dotsjax.model.semantic_encoder import SemanticEncoder

STOP_THRESHOLD = 0.8
Latents = Float[Array, "*batch latent"]


class Core(nnx.Module):
    def __init__(self, config: ModelConfig, precision_policy: PrecisionPolicy, *, unrolled: bool) -> None:
        self.lm = LanguageModel(config.lm, precision_policy, unrolled=unrolled)
        self.semantic_encoder = SemanticEncoder(config, precision_policy, unrolled=unrolled)
        self.dit = DiT(config, precision_policy, unrolled=unrolled)
        self.stop_head = SiluMlp(config.lm.hidden_size, config.lm.hidden_size, 2, precision_policy)
        self.latent_mean = constant(config.latent_dim)
        self.latent_var = constant(config.latent_dim)

    def normalize_latents(self, raw: Latents) -> Latents:
        """The VAE and the semantic encoder deal in raw latents, the DiT in normalised ones."""
        return (raw - self.latent_mean[...]) / jnp.sqrt(self.latent_var[...])

    def denormalize_latents(self, normalised: Latents) -> Latents:
        return normalised * jnp.sqrt(self.latent_var[...]) + self.latent_mean[...]

    def stop_probability(self, state: Float[Array, "*batch lm_width"]) -> Float[Array, "*batch"]:
        """That the patch made from this LM state is the last."""
        return jax.nn.softmax(self.stop_head(state))[..., 1]
