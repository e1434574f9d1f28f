"""Runs requests through the PyTorch reference in true float32. It needs the reference's environment, not dotsjax.

    python reference_side.py JOB.json

The job names a `model`, an `output` folder and `cases`, each a request under dotsjax's option names with its `noise`
file. Every case leaves `<name>.npz`: the waveform, the seconds taken and, with `trace`, each stage's input and output.
"""

import collections
import json
import os
import resource
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from dots_tts.data import edit_instruction
from dots_tts.edit_runtime import DotsTtsEditRuntime
from loguru import logger

PROBE_TIME = 0.3
RENAMED = {"source_audio": "source_audio_path", "prompt_audio": "prompt_audio_path"}


def given_noise(path: str, model: Any) -> list[Any]:
    """Patches that replace the reference's random draws, and its random crop with the recording's start."""
    arrays = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    flow, sample_recording = iter(arrays["flow"]), model.core.io_helper.sample_from_latent

    def next_draw(*_: Any, **options: Any) -> torch.Tensor:
        return next(flow)[None].to(model.core.hidden_proj.weight)

    def sample(posterior: torch.Tensor) -> torch.Tensor:
        with mock.patch("torch.randn_like", lambda mean: arrays["posterior"][: mean.shape[2]].T.to(mean)):
            return sample_recording(posterior)

    return [
        mock.patch("torch.randn", next_draw),
        mock.patch("torch.randn_like", next_draw),
        mock.patch.object(model.core.io_helper, "sample_from_latent", sample),
        mock.patch("random.randint", min),
    ]


class Trace:
    """Listens at the seams between stages, and joins what passes them along time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._parts: dict[str, list[torch.Tensor]] = collections.defaultdict(list)

    def patches(self) -> list[Any]:
        model, semantic = self._model, self._model._get_patch_encoder_inference()
        vae = model._get_vocoder_inference()

        def heard(given: Any, made: Any) -> dict[str, Any]:
            return {"semantic_in": given[0][0], "semantic_out": made[0][0]}

        return [
            self._tap(model, "generate_audio", lambda given, _: {"tokens": given[0]["generation_schedule"][0]}),
            self._tap(model, "_prepare_prompt_audio_for_conditioning", lambda _, made: {"recording": made[0][0]}),
            self._tap(model.xvector_extractor.model, "forward", lambda g, m: {"filterbank": g[0][0], "speaker": m[0]}),
            self._tap(vae, "extract_latents", lambda _, made: {"posterior": made[0].T}),
            self._tap(semantic, "prefill_with_state", heard),
            self._tap(semantic, "decode_patch_with_state", heard),
            self._tap(model._get_llm_inference(), "step", lambda _, made: {"lm_in": made[0][0], "lm_out": made[1][0]}),
            self._tap(model, "_append_hidden_chunk", lambda given, _: {"dit_states": given[1][0, -1:]}),
            self._tap(model, "_append_history_chunk", lambda given, _: {"dit_patches": given[1]}),
            self._tap(vae, "decode_latents", lambda given, _: {"latents": given[0][0]}),
        ]

    def _tap(self, owner: Any, method: str, pick: Callable[[Any, Any], dict[str, Any]]) -> Any:
        original = getattr(owner, method)

        def listening(*arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            for name, value in pick(arguments, result).items():
                self._parts[name].append(value.clone())
            return result

        return mock.patch.object(owner, method, listening)

    @torch.no_grad()
    def arrays(self) -> dict[str, np.ndarray]:
        core, found = self._model.core, {name: torch.cat(parts) for name, parts in self._parts.items()}
        found["dit_states"] = found["dit_states"][: len(found["dit_patches"])]
        found["stop"] = core.eos_proj(found["lm_out"])
        found["dit_noisy"] = found["dit_patches"].flip(0, 2)
        found["dit_velocity"] = self._training_velocity(found)
        return {name: value.cpu().numpy() for name, value in found.items()} | {"dit_time": np.float32(PROBE_TIME)}

    def _training_velocity(self, found: dict[str, torch.Tensor]) -> torch.Tensor:
        """The DiT's full-sequence call on the patches that were made."""
        core, (count, size, _) = self._model.core, found["dit_patches"].shape
        device = found["dit_patches"].device
        inputs = core.io_helper.prepare_meanflow_inputs_for_dit(
            hiddens=found["dit_states"][None],
            latents=found["dit_patches"].flatten(0, 1)[None],
            noise_latents=found["dit_noisy"].flatten(0, 1)[None],
            latent_lens=torch.tensor([count * size], device=device),
            hidden_proj=core.hidden_proj,
            latent_proj=core.latent_proj,
            noisy_proj=core.coordinate_proj,
            span_mask=torch.ones(1, count, dtype=torch.bool, device=device),
            cfg_mask=torch.zeros(1, dtype=torch.bool, device=device),
            hidden_patch_size=1,
            latent_patch_size=size,
        )
        times = torch.tensor([PROBE_TIME], device=device)
        velocity = core.velocity_field_predictor(
            x=inputs["fm_seq"],
            timesteps=times,
            duration=times,
            attn_mask=inputs["fm_attn_mask"],
            pos_ids=inputs["fm_pos_ids"],
            g_cond=core.xvec_proj(found["speaker"][None]) if "speaker" in found else None,
        )
        return velocity[0].unflatten(0, (2, count, size + 1))[1, :, 1:]


def run_case(runtime: Any, case: dict[str, Any]) -> dict[str, Any]:
    options = {RENAMED.get(name, name): value for name, value in case["request"].items()}
    runtime.max_generate_length = options.pop("max_generate_length", 500)
    if "use_xvector" in options:
        options["use_xvector"] = {"on": True, "off": False}.get(options["use_xvector"], "auto")
    runtime.model._prompt_feature_cache.clear()
    trace = Trace(runtime.model) if case.get("trace") else None
    noise = given_noise(options.pop("noise"), runtime.model) if "noise" in options else []
    for patch in noise + (trace.patches() if trace else []):
        patch.start()
    start = time.perf_counter()
    result = (runtime.generate if "text" in options else runtime.generate_edit)(**options)
    waveform = result["audio"].flatten().float().cpu().numpy()
    seconds = time.perf_counter() - start
    mock.patch.stopall()
    return {"waveform": waveform, "seconds": seconds} | (trace.arrays() if trace else {})


def transcripts(instruction: str) -> list[Any]:
    renderers = edit_instruction.render_source_text, edit_instruction.render_target_text
    return [
        *(render(instruction).strip() for render in renderers),
        edit_instruction.resolve_edit_use_xvector("auto", instruction),
    ]


def run_job(job: dict[str, Any]) -> None:
    output, start = Path(job["output"]), time.perf_counter()
    precision = job.get("precision", "float32")
    # On a GPU its own warm-up compiles every length. Callers warm up with the requests that they time.
    runtime = DotsTtsEditRuntime.from_pretrained(
        job["model"], precision=precision, optimize=job.get("optimize", False), warmup_on_optimize=False
    )
    summary: dict[str, Any] = {"load_seconds": time.perf_counter() - start}
    torch.set_num_threads(os.cpu_count() or 1)  # left alone, it takes one core
    if precision == "float32":
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
    if job.get("save_as"):
        stats = torch.load(runtime.model.latent_stats_path, weights_only=False)
        runtime.model.save_pretrained(job["save_as"])
        torch.save(
            {name: torch.as_tensor(v)[None] for name, v in stats.items()}, Path(job["save_as"], "latent_stats.pt")
        )
    for name, case in job["cases"].items():
        np.savez(output / f"{name}.npz", **run_case(runtime, case))
    summary["transcripts"] = [transcripts(instruction) for instruction in job.get("instructions", [])]
    summary["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    (output / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    logger.remove()
    warnings.simplefilter("ignore")
    run_job(json.loads(Path(sys.argv[1]).read_text()))
