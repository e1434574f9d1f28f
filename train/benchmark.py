"""Times training on random weights of the released widths, beside the PyTorch reference if its python is named.

    python train/benchmark.py step --reference-python REFERENCE_ENV/bin/python

step     `prepare`, then one update on the same utterances: at two depths on a CPU, at full depth elsewhere
loader   planning, padding and reading on one core, with the paper's mixture and lengths of 2 to 40 s
lora     `dotsjax train configs/lora.yaml` for three steps at the released size

Nothing is downloaded.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))

import jax
import numpy as np
import soundfile

from convert.reference import run_reference
from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.checkpoint.base import Checkpoint
from dotsjax.checkpoint.random_weights import write_random_checkpoint
from dotsjax.checkpoint.sizes import RELEASED, TINY, merged
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.data.dataset import PreparedDataset
from dotsjax.data.loader import Loader, LoaderPosition
from dotsjax.data.mixture import PackedLengths
from dotsjax.data.settings import DataSettings
from dotsjax.diagnostics.inference import describe_devices
from dotsjax.model.config import ModelConfig
from dotsjax.model.flops import product_weights
from dotsjax.prepare.config import PrepareConfig
from dotsjax.prepare.job import PrepareJob
from dotsjax.runtime.sharding import make_mesh
from dotsjax.training.batch_sharder import BatchSharder
from dotsjax.training.config import TrainConfig
from dotsjax.training.train_step import StepInputs, TrainStep
from dotsjax.training.usage import FlopCounter, peak_flops
from infer.benchmark import SECONDS, VOCABULARY, WORDS, peak_gb, report

Row = dict[str, Any]
FULL = ModelConfig.model_validate(RELEASED)
_TAGS = "<del>{}</del>", '<emo type="sad" level="2">{}</emo>', "<rate, factor=1.2>{}</rate>", '{}<pause act="ins"/>'


def write_rows(directory: Path, lengths: Any, name: str, *, pairs: bool = False) -> tuple[Path, list[Row]]:
    rows = []
    for number, seconds in enumerate(lengths):
        paths = [str(directory / f"{name}{number}-{side}.wav") for side in range(1 + pairs)]
        for side, path in enumerate(paths):
            soundfile.write(path, synthesize_test_audio((seconds - 0.5) * (1 - 0.05 * side), 16_000, number), 16_000)
        words = np.resize(WORDS.split(), round(len(WORDS.split()) * seconds / SECONDS)).tolist()
        if pairs:
            words[1] = _TAGS[number % len(_TAGS)].format(words[1])
            rows.append({"source_audio": paths[0], "target_audio": paths[1], "instruction": " ".join(words)})
        else:
            rows.append({"fid": str(number), "audio": paths[0], "text": " ".join(words)})
    (manifest := directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return manifest, rows


def prepare(manifests: list[Path], directory: Path, checkpoint: Checkpoint) -> None:
    job, start = PrepareJob(manifests, directory, PrepareConfig(held_out=0)), time.perf_counter()
    stats = job.run(checkpoint)
    seconds = time.perf_counter() - start - job.timing_stats.compile_seconds
    report(prepare_seconds=round(seconds, 1), audio_seconds_per_second=round(stats.audio_seconds / seconds, 2))


def time_ours(checkpoint: Checkpoint, data: Path, options: argparse.Namespace) -> tuple[float, float]:
    """The seconds of an update, and those of its audio: every utterance once, in one row that they just fit."""
    mesh, model = make_mesh(jax.devices()[:1]), checkpoint.config
    loader = Loader(PreparedDataset([data]), DataSettings(), model, checkpoint.tokenizer, 0)
    examples = {e.entries[0].row: e for row in loader.window(0) for e in row.examples}.values()
    # With the share of padding that a real row has.
    loader.size = PackedLengths(
        *(int(1.025 * total + 7) // 8 * 8 for total in np.sum([e.size for e in examples], axis=0))
    )
    config = TrainConfig(rows=1, accumulation=1, remat=options.remat, precision=options.precision)
    step, sharder = TrainStep(model, config, mesh, loader.size, loader.max_patch_count), BatchSharder(config, mesh)
    batch = sharder.build_batch(loader, [loader.empty_row()._replace(examples=examples)])
    state, frozen, start = (
        step.create_initial_state(checkpoint),
        step.load_frozen_weights(checkpoint),
        time.perf_counter(),
    )
    inputs = StepInputs(batch, batch.rows, np.float32(2e-5), sharder.broadcast_to_rows(0))
    compiled = step.compile(1)
    compiling, seconds = time.perf_counter() - start, []
    for _ in range(1 + options.repeats):
        start = time.perf_counter()
        state, result = jax.block_until_ready(compiled(state, frozen, inputs))
        seconds.append(time.perf_counter() - start)
    if options.profile:
        with jax.profiler.trace(options.profile, create_perfetto_trace=True):
            jax.block_until_ready(compiled(state, frozen, inputs))
    warm, flops = (
        float(min(seconds[1:])),
        FlopCounter(model, step.abstract_state.weights, step.abstract_frozen.core).flops(result.token_counts),
    )
    mfu = flops / warm / peak_flops(jax.devices()[:1])
    assert result.is_applied
    report(seconds=round(warm, 3), compile_seconds=round(compiling, 1), mfu=round(mfu, 3), peak_gb=peak_gb())
    return warm, float(result.token_counts.inputs[2]) * model.patch_seconds


def time_reference(directory: Path, rows: list[Row], options: argparse.Namespace) -> tuple[float, float]:
    """One update over batches of similar lengths, after a short one: the seconds of its core, and of its encoders."""
    batches = [rows[first : first + options.reference_batch] for first in range(0, len(rows), options.reference_batch)]
    cases = {"warm": {"batches": [rows[:1]]}} | {str(n): {"batches": batches} for n in range(options.repeats)}
    side = "reference_training.py"
    traces, summary = run_reference(options.reference_python, directory, cases, side, precision=options.precision)
    parts = [(own["seconds"] - own["encoding_seconds"], own["encoding_seconds"]) for own in list(traces.values())[1:]]
    core, encoding = np.min(parts, axis=0)
    report(reference_core_seconds=round(core, 3), encoding_seconds=round(encoding, 3), peak_gb=summary["peak_gb"])
    return core, encoding


def time_step(options: argparse.Namespace, scratch: Path) -> None:
    on_cpu = jax.default_backend() == "cpu"
    options.precision = options.precision or ("float32" if on_cpu else "bfloat16")
    options.reference_batch = options.reference_batch or (1 if on_cpu else 4)  # alone, an utterance needs no padding
    options.repeats = options.repeats or (2 if on_cpu else 9)
    manifest, rows = write_rows(scratch, np.linspace(2, 40, options.utterances or (4 if on_cpu else 8)), "utterance")
    report(devices=list(describe_devices()), precision=options.precision, remat=options.remat)
    work, times, audio, base_size = [], [], 0.0, TINY if options.tiny else RELEASED
    for depth in options.depths or ((1, 5) if on_cpu else (0,)):
        layers = {"num_layers": depth}
        size = merged(base_size, {"PatchEncoder": layers, "DiT": layers, "llm": {"num_hidden_layers": depth}})
        directory = write_random_checkpoint(scratch / f"depth {depth}", size if depth else base_size, words=VOCABULARY)
        checkpoint = open_checkpoint(directory)
        if not times:
            prepare([manifest], scratch / "data", checkpoint)
        report(depth=depth or "full")
        theirs = time_reference(directory, rows, options) if options.reference_python else (np.nan, np.nan)
        ours, audio = time_ours(checkpoint, scratch / "data", options)
        times.append((ours, *theirs))
        work.append(_work(checkpoint.config))
    # Time is taken to be linear in the blocks' arithmetic.
    full = np.polyval(np.polyfit(work, times, 1), _work(FULL)) if len(times) > 1 else np.array(times[0])
    full[1] += np.min(times, axis=0)[2]  # encoding does not depend on depth, and its noise must not be extrapolated
    report(
        at="full depth, extrapolated" if len(times) > 1 else "this depth",
        audio_seconds=round(audio, 1),
        audio_seconds_per_second=round(audio / full[0], 3),
        reference_audio_seconds_per_second=round(audio / full[1], 3),
        speed_up=round(full[1] / full[0], 2),
    )


def _work(model: ModelConfig) -> float:
    return float(np.dot(product_weights(model), (1.55, 1, 1)))  # an utterance has about 1.55 tokens to a patch


def time_loader(scratch: Path) -> None:
    """The records have the released size; a small VAE makes them."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    small = TINY["vocoder"] | {"latent_dim": 128, "mi_num_layers": 1}
    size = merged(TINY, {"latent_dim": 128, "vocoder": small, "speaker_encoder": False})
    checkpoint = open_checkpoint(write_random_checkpoint(scratch / "model", size, words=VOCABULARY))
    lengths = np.random.default_rng(0).uniform(2, 40, 200)
    manifests = [
        write_rows(scratch, lengths[:120], "tts")[0],
        write_rows(scratch, lengths[120:], "pair", pairs=True)[0],
    ]
    prepare(manifests, scratch / "data", checkpoint)
    loader = Loader(PreparedDataset([scratch / "data"]), DataSettings(), FULL, checkpoint.tokenizer, 0)
    start = time.perf_counter()
    rows = [row for number in range(10, 20) for row in loader.window(number)]
    sizes, costs = np.sum([e.size[:3] for row in rows for e in row.examples], axis=0), np.array(product_weights(FULL))
    report(
        row=loader.size._asdict(),
        padding=round(1 - costs @ sizes / (len(rows) * costs @ loader.size[:3]), 4),
        planned_audio_seconds_per_second=round(sizes[2] * FULL.patch_seconds / (time.perf_counter() - start)),
    )
    start, patches = time.perf_counter(), 0
    for batch, _ in itertools.islice(loader.batches(LoaderPosition(), 8, range(8), threads=2), 100):
        patches += (batch.rows.target_segments >= 0).sum()
    report(loaded_audio_seconds_per_second=round(patches * FULL.patch_seconds / (time.perf_counter() - start)))


def time_lora(options: argparse.Namespace, scratch: Path) -> None:
    model = options.model or write_random_checkpoint(scratch / "model", RELEASED, words=VOCABULARY)
    manifests = [write_rows(scratch, (3, 4, 6), "tts")[0], write_rows(scratch, (3, 4), "pair", pairs=True)[0]]
    prepare(manifests, scratch / "data", open_checkpoint(model))
    overrides = f"model.checkpoint={model}", f"data.sources=[{scratch / 'data'}]", "rows=1", "accumulation=1"
    small = "data.row_patches=64", "data.max_seconds=8"
    command = [sys.executable, "-m", "dotsjax", "train", ROOT / "configs/lora.yaml", "--output-dir", scratch / "run"]
    _, status, usage = os.wait4(subprocess.Popen([*command, "--steps", "3", *overrides, *small]).pid, 0)
    print((scratch / "run/metrics.jsonl").read_text(), end="")
    report(status=status, peak_gb=usage.ru_maxrss * 1024 / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["step", "loader", "lora"])
    parser.add_argument("--reference-python", help="an interpreter that has dots-tts")
    parser.add_argument(
        "--reference-batch", type=int, help="utterances in each of its batches (default: 1 on a CPU, 4)"
    )
    parser.add_argument("--depths", type=int, nargs="+", help="layers in each network; 0 is the full model")
    parser.add_argument("--utterances", type=int, help="in the update, spread over 2 to 40 s")
    parser.add_argument("--repeats", type=int, help="the fastest counts")
    parser.add_argument("--precision", choices=["float32", "bfloat16"])
    parser.add_argument("--remat", choices=["full", "products", "none"], default="products")
    parser.add_argument("--profile", help="a folder for a trace of one more step")
    parser.add_argument("--model", type=Path, help="for lora: a checkpoint in place of new random weights")
    parser.add_argument("--tiny", action="store_true", help="for step: a tiny model, to try the benchmark itself")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other processes share the GPU
    with tempfile.TemporaryDirectory() as name:
        if options.mode == "loader":
            time_loader(Path(name))
        else:
            (time_step if options.mode == "step" else time_lora)(options, Path(name))


if __name__ == "__main__":
    main()
