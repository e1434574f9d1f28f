"""Checks this machine's devices against plain float32 on the CPU, with small random weights."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.checkpoint.random_weights import write_random_checkpoint
from dotsjax.checkpoint.sizes import TINY, merged
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.inference.model import Model
from dotsjax.inference.requests import Edit, Request, Speak

# Heads as wide as the released ones, so that the device picks kernels of the same kind.
_HEADS = {"hidden_size": 128, "num_heads": 2, "ffn_hidden_size": 256}
_SIZE = merged(TINY, {"DiT": _HEADS, "PatchEncoder": _HEADS, "llm": {"hidden_size": 256, "num_attention_heads": 2}})
_RATE = 16_000


class Check(NamedTuple):
    name: str
    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Relative L2 distance; infinite if the shapes differ."""
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def allow_cpu() -> None:
    """The checks need the CPU even where JAX_PLATFORMS names only an accelerator. Call before JAX starts."""
    if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")


def describe_devices() -> Iterator[str]:
    yield f"JAX {jax.__version__}, back end {jax.default_backend()}"
    for device in jax.local_devices():
        limit = (device.memory_stats() or {}).get("bytes_limit")
        yield f"device {device.id}: {device.device_kind}" + (f", {limit / 2**30:.1f} GiB" if limit else "")


def run_checks(mesh: str | None = None, attention: str = "paged") -> Iterator[Check]:
    recording = synthesize_test_audio(3, _RATE)
    # The prompt fills more than one cache page.
    requests: list[Request] = [
        Edit(source_audio=(recording, _RATE), instruction="one <del>two</del> three", max_generate_length=26),
        Speak(text="four", prompt_audio=(recording, _RATE), prompt_text="one two three", max_generate_length=23),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = open_checkpoint(write_random_checkpoint(Path(scratch, "model"), _SIZE))
        cpu_model = Model(
            checkpoint, precision="float32", attention="plain", devices=jax.local_devices(backend="cpu")[:1]
        )
        expected = [result.audio for result in cpu_model.generate(requests, slots=1)]
        cpu_encoded = cpu_model.get_replica().encoder.encode_prompt(recording, needs_posterior=True, needs_speaker=True)
        for precision, bound in (("float32", 1e-4), ("bfloat16", 5e-2)):
            model = Model(checkpoint, precision=precision, mesh=mesh, attention=attention)
            results = list(model.generate(requests * model.replica_count, slots=2))
            encoded = model.get_replica().encoder.encode_prompt(recording, needs_posterior=True, needs_speaker=True)
            for name, actual, cpu_output in zip(("VAE encoder", "speaker encoder"), encoded, cpu_encoded, strict=True):
                yield Check(
                    f"{precision}: {name}", compute_relative_error(np.asarray(actual), np.asarray(cpu_output)), 1e-4
                )
            for offset, name in enumerate(("edit", "cloned speech")):
                errors = [compute_relative_error(result.audio, expected[offset]) for result in results[offset::2]]
                yield Check(f"{precision}: {name}, batched, {attention} attention", float(np.max(errors)), bound)
