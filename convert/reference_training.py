"""Runs the PyTorch reference's training step on utterances. It needs the reference's environment, not dotsjax.

    python reference_training.py JOB.json

Each case has `batches` of manifest rows. With a `noise` file, its one batch takes that noise and each row's own `time`,
`conditioned` and `voiced`, and leaves its inputs, losses and gradients. Without, it leaves the seconds of one update.
"""

import json
import os
import resource
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from dots_tts.data.collator import PadCollator
from dots_tts.data.pipelines.tts_pipeline import BasicTtsPipeline
from dots_tts.models.dots_tts.model import DotsTtsModel
from dots_tts.training.losses import collapse_loss_terms
from loguru import logger

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def clock() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def collate(model: Any, rows: list[dict[str, Any]]) -> dict[str, Any]:
    grid = SimpleNamespace(
        train_audio_sample_rate=model.vocoder.sample_rate,
        audio_samples_per_llm_token=model.hop_size * model.config.patch_size,
    )
    batch = PadCollator(model.tokenizer)([BasicTtsPipeline(model.tokenizer, grid).process_sample(row) for row in rows])
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}


def mean_losses(model: Any, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
    sums, totals = collapse_loss_terms(model(model.prepare_training_batch(batch)))
    return {name: sums[name] / totals[name].clamp_min(1) for name in sums}


def compare(model: Any, case: dict[str, Any]) -> dict[str, Any]:
    (rows,) = case["batches"]
    batch, noise = collate(model, rows), {name: torch.from_numpy(x) for name, x in np.load(case["noise"]).items()}
    assert batch["fids"] == [row["fid"] for row in rows]
    # Its own examples mask the whole cross-entropy. This covers every label up to the end of the audio.
    batch["loss_mask"] = (torch.arange(batch["labels"].shape[1]) < batch["input_ids_lengths"][:, None] - 1).float()
    # A batch's padding changes its last frames and speaker vectors, so those are made one utterance at a time.
    alone = [model.prepare_training_inputs(collate(model, [row])) for row in rows]
    posteriors = torch.nn.utils.rnn.pad_sequence([own["latents"][0].T for own in alone], batch_first=True).mT
    mock.patch.object(model.vocoder, "extract_latents", lambda _: posteriors).start()
    speakers = torch.cat([own["xvector"] for own in alone])
    mock.patch.object(model.xvector_extractor, "forward", lambda *_, **__: speakers).start()
    frames = batch["sample"].shape[-1] // model.hop_size
    normals = [noise["posterior"][:frames].T, noise["flow"].flatten(0, 1)[:frames]]
    kept = [torch.tensor([float(row[name]) for row in rows]) for name in ("voiced", "conditioned")]
    with (
        mock.patch("torch.randn_like", lambda like, **_: normals.pop(0).expand_as(like)),
        mock.patch("torch.rand", lambda *_, **__: torch.tensor([row["time"] for row in rows])),
        mock.patch("torch.Tensor.uniform_", lambda *_: kept.pop(0)),
    ):
        losses = mean_losses(model, batch)
    sum(losses.values()).backward()
    inputs = model.prepare_training_inputs(batch)
    found = losses | {name: inputs[name] for name in ("input_ids", "latents", "latent_lengths", "xvector")}
    found |= {f"gradient.{name}": weight.grad for name, weight in model.core.named_parameters()}
    return {name: value.detach().numpy() for name, value in found.items()}


def time_update(model: Any, optimizer: Any, case: dict[str, Any], precision: str) -> dict[str, Any]:
    """Reading the audio is left out, as if workers did it."""
    batches, encode, encoding = [collate(model, rows) for rows in case["batches"]], model.prepare_training_inputs, []

    def timed(batch: dict[str, Any]) -> dict[str, Any]:
        began, inputs = clock(), encode(batch)
        encoding.append(clock() - began)
        return inputs

    model.prepare_training_inputs, start = timed, clock()
    for batch in batches:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = sum(mean_losses(model, batch).values())
        (loss / len(batches)).backward()
    torch.nn.utils.clip_grad_norm_(model.core.parameters(), 2)
    optimizer.step()
    optimizer.zero_grad()
    del model.prepare_training_inputs
    return {"seconds": clock() - start, "encoding_seconds": sum(encoding)}


def run_job(job: dict[str, Any]) -> None:
    output, model = Path(job["output"]), DotsTtsModel.from_pretrained(job["model"]).float().to(DEVICE).train()
    torch.set_num_threads(os.cpu_count() or 1)
    optimizer = torch.optim.AdamW(model.core.parameters(), 2e-5, (0.9, 0.99), fused=True)
    for name, case in job["cases"].items():
        arrays = compare(model, case) if "noise" in case else time_update(model, optimizer, case, job["precision"])
        np.savez(output / f"{name}.npz", **arrays)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    (output / "summary.json").write_text(json.dumps({"peak_gb": peak}))


if __name__ == "__main__":
    logger.remove()
    warnings.simplefilter("ignore")
    run_job(json.loads(Path(sys.argv[1]).read_text()))
