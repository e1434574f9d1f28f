"""Calls the PyTorch reference, which lives in an environment of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from dotsjax.errors import DotsError
from dotsjax.model.config import ModelConfig

INSTALL = "pip install dots-tts==0.3.1 torch==2.11.0 torchaudio==2.11.0"
Trace = dict[str, np.ndarray]


def default_python() -> str:
    return os.environ.get("DOTS_REFERENCE_PYTHON", sys.executable)


def run_reference(
    python: str, model: Path, cases: dict[str, Any], side: str = "reference_side.py", **settings: Any
) -> tuple[dict[str, Trace], Any]:
    """Each case's arrays, and the run's summary. See the script `side` for the cases and settings."""
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch, "job.json")
        job.write_text(json.dumps({"model": model, "output": scratch, "cases": cases} | settings, default=os.fspath))
        script = Path(__file__).with_name(side)
        done = subprocess.run([python, script, job], capture_output=True, text=True, check=False)
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
            hint = f"; in an environment of its own, {INSTALL}, and name its python" if "No module" in cause else ""
            raise DotsError(f"the reference failed under {python}: {cause}{hint}")
        traces = {name: dict(np.load(Path(scratch, f"{name}.npz"))) for name in cases}
        return traces, json.loads(Path(scratch, "summary.json").read_text())


def write_noise(path: Path, config: ModelConfig, seed: int = 0) -> Path:
    """Noise for both implementations. Sums of uniform draws, whose stream NumPy keeps from version to version."""
    generator = np.random.default_rng(seed)

    def draw(*shape: int) -> np.ndarray:
        return (generator.random((12, *shape)).sum(axis=0) - 6).astype(np.float32)

    np.savez(path, posterior=draw(2048, config.latent_dim), flow=draw(1024, config.patch_size, config.latent_dim))
    return path
