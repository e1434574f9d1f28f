"""Times generation on random weights of the released size, beside the PyTorch reference if its python is named.

    python infer/benchmark.py single --reference-python REFERENCE_ENV/bin/python

single   one edit of a 7.1 s recording: cold, warm, to the first streamed chunk, and by stage
batch    edits of 3 to 8 s at once: throughput, and by stage
length   time per patch early and late in 40 s of speech
threads  eight `Model.edit` calls on nano from eight threads, beside one `generate` call on the same edits
rows     `dotsjax batch` on a tiny model: time and memory for 1,000 and 10,000 rows

Nothing is downloaded. Random weights never stop, so each edit is given a target as long as its source.
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import numpy as np
import soundfile

import dotsjax
from convert.reference import run_reference, write_noise
from dotsjax.audio.io import read_audio
from dotsjax.audio.prepare import prepare_source
from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.audio.waveform import Recording
from dotsjax.checkpoint.random_weights import write_random_checkpoint
from dotsjax.checkpoint.sizes import RELEASED, TINY, merged
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.constants import BUNDLED, NANO
from dotsjax.diagnostics.inference import compute_relative_error, describe_devices

# From Sense and Sensibility; it takes 7.1 s to read.
WORDS = (
    "and mister john dashwood had then leisure to consider how much "
    "there might be prudently in his power to do for them"
)
SECONDS = 7.1
# So that the toy tokenizer gives about as many tokens as the released one.
VOCABULARY = f"{WORDS} sub targ time 原文 本 语音 编辑 指令 文本 后"
Fields = dict[str, Any]


class WarmedUp(Exception):
    """Ends a run at its first audio, when everything has been compiled."""

    @classmethod
    def interrupt(cls, _: float) -> None:
        raise cls


def report(**figures: Any) -> None:
    print(json.dumps(figures, default=float), flush=True)


def peak_gb() -> float:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)


def ensure_checkpoint(options: argparse.Namespace, scratch: Path) -> Path:
    directory = options.model or scratch / "model"
    if not directory.exists():
        size = merged(TINY if options.tiny else RELEASED, {"meanflow": {"enabled": True}} if options.meanflow else {})
        write_random_checkpoint(directory, size, words=VOCABULARY)
    return directory


def make_edits(options: argparse.Namespace, directory: Path, scratch: Path) -> list[Fields]:
    config = open_checkpoint(directory).config
    samples, rate = read_audio(options.audio) if options.audio else (synthesize_test_audio(SECONDS, 16_000), 16_000)
    noise, edits = write_noise(scratch / "noise.npz", config), []
    lengths = [len(samples) / rate] if options.mode == "single" else np.linspace(3, 8, options.items)
    for index, seconds in enumerate(lengths):
        recording = Recording(np.resize(samples, round(seconds * rate)), rate)
        soundfile.write(path := scratch / f"{index}.wav", *recording, subtype="FLOAT")
        words = (WORDS.split() * 2)[: round(len(WORDS.split()) * seconds / SECONDS)]
        words[6] = f'<sub targ="time">{words[6]}</sub>'
        patches = len(prepare_source(recording, config.vae.sample_rate, config.patch_samples)) // config.patch_samples
        edit = {"source_audio": str(path), "instruction": " ".join(words)}
        if options.reference_python:
            edit["noise"] = str(noise)
        limit = 94 if options.mode == "single" else 2 * patches
        edits.append(edit | {"max_generate_length": limit, "num_steps": 4 if config.meanflow.enabled else 10})
    return edits


def time_reference(options: argparse.Namespace, directory: Path, edits: list[Fields]) -> tuple[float, list[np.ndarray]]:
    # A GPU compiles for each length, so it runs every edit once before. On a CPU two patches are enough.
    short_edit = edits[0] | {"max_generate_length": edits[0]["max_generate_length"] // 2 + 2}
    warm_up_edits = [short_edit] if jax.default_backend() == "cpu" else edits
    cases = {str(index): {"request": edit} for index, edit in enumerate([*warm_up_edits, *edits])}
    traces, summary = run_reference(
        options.reference_python, directory, cases, optimize=True, precision=options.precision
    )
    timed = list(traces.values())[len(warm_up_edits) :]
    seconds = sum(float(trace["seconds"]) for trace in timed)
    report(
        reference_seconds=round(seconds, 2), load_seconds=round(summary["load_seconds"], 1), peak_gb=summary["peak_gb"]
    )
    return seconds, [trace["waveform"] for trace in timed]


def time_edits(options: argparse.Namespace, directory: Path, scratch: Path) -> None:
    edits = make_edits(options, directory, scratch)
    # First, and in a process of its own: the two do not fit in memory together.
    reference = time_reference(options, directory, edits) if options.reference_python else None
    report(devices=list(describe_devices()))
    start = time.perf_counter()
    model = dotsjax.load(directory, precision=options.precision)
    report(load_seconds=round(time.perf_counter() - start, 1), precision=model.precision)
    requests = [dotsjax.Edit(**edit) for edit in edits]

    def run() -> tuple[float, list[dotsjax.Result]]:
        model.get_replica().encoder_cache.clear()  # so that every run encodes its recordings, as the reference does
        start = time.perf_counter()
        results = list(model.generate(requests, slots=options.slots))
        for result in results:
            if result.error:
                raise result.error
        return time.perf_counter() - start, results

    if options.mode == "single":
        report(first_run_seconds=round(run()[0], 1))
    else:
        with contextlib.suppress(WarmedUp):
            list(model.generate(requests, slots=options.slots, progress=WarmedUp.interrupt))
    report(compile_seconds=round(model.timing_stats.compile_seconds, 1))
    model.release_cache()  # waits for the aborted requests
    stats_before = model.get_stats()
    warm, results = run()
    active_steps, total_steps = np.subtract(model.get_stats(), stats_before)[-2:]
    audio = sum(result.duration for result in results)
    report(
        warm_seconds=round(warm, 2),
        audio_seconds=round(audio, 2),
        audio_seconds_per_second=round(audio / warm, 4),
        rtf=round(warm / audio, 3),
        slots_busy=round(active_steps / total_steps, 3),
        peak_gb=peak_gb(),
    )
    if reference:
        error = max(
            compute_relative_error(result.audio, theirs) for result, theirs in zip(results, reference[1], strict=True)
        )
        report(speed_up=round(reference[0] / warm, 2), waveform_error=error)
    if options.mode == "single":
        model.get_replica().encoder_cache.clear()
        start = time.perf_counter()
        next(chunks := model.stream(requests[0]))
        report(first_chunk_seconds=round(time.perf_counter() - start, 3))
        chunks.close()
        model.release_cache()  # waits for the aborted stream
    if options.stages:
        model.timing_stats.stage_seconds = collections.defaultdict(float)
        run()
        report(stage_seconds={name: round(seconds, 2) for name, seconds in model.timing_stats.stage_seconds.items()})


def time_length(options: argparse.Namespace, directory: Path) -> None:
    model = dotsjax.load(directory, precision=options.precision)
    request = dotsjax.Speak(text=WORDS, max_generate_length=250)
    chunks = model.stream(request)
    next(chunks)  # compiles
    start, first, made = time.perf_counter(), 0.0, 0.0
    for chunk in chunks:
        made += len(chunk) / model.config.patch_samples
        if made - first >= 40:
            seconds = (time.perf_counter() - start) / (made - first)
            report(patches=f"{first:.0f} to {made:.0f}", seconds_per_patch=round(seconds, 4))
            start, first = time.perf_counter(), made


def time_threads(options: argparse.Namespace) -> None:
    model = dotsjax.load(NANO, precision=options.precision)
    start = time.perf_counter()
    model.warm_up()
    report(warm_up_seconds=round(time.perf_counter() - start, 1))
    rows = itertools.cycle(map(json.loads, (BUNDLED / "demo.jsonl").read_text().splitlines()))
    edits = [
        {"source_audio": BUNDLED / row["source_audio"], "instruction": row["instruction"], "seed": seed}
        for seed, row in zip(range(options.items), rows, strict=False)
    ]
    seconds = collections.defaultdict(list)
    with ThreadPoolExecutor(len(edits)) as executor:
        calls = {
            "generate": lambda: list(model.generate([dotsjax.Edit(**edit) for edit in edits])),
            "threads": lambda: list(executor.map(lambda edit: model.edit(**edit), edits)),
        }
        for name, call in list(calls.items()) * 7:
            model.get_replica().encoder_cache.clear()
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    report(median_seconds={name: round(float(np.median(values)), 2) for name, values in seconds.items()})


def time_rows(scratch: Path) -> None:
    directory = write_random_checkpoint(scratch / "model", TINY, words=VOCABULARY)
    soundfile.write(scratch / "in.wav", synthesize_test_audio(1, 16_000), 16_000)
    kinds = {"text": WORDS[:30]}, {"source_audio": "in.wav", "instruction": "and <del>mister</del> john"}
    for count in (100, 1000, 10_000):  # the first fills the compilation cache
        rows = (kinds[i % 2] | {"id": i, "max_generate_length": 12 + i % 5, "num_steps": 2} for i in range(count))
        (manifest := scratch / f"{count}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = [
            sys.executable,
            "-m",
            "dotsjax",
            "batch",
            manifest,
            "--model",
            directory,
            "--output-dir",
            scratch / str(count),
        ]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        report(
            rows=count,
            seconds=round(time.perf_counter() - start, 1),
            peak_gb=usage.ru_maxrss * 1024 / 1e9,
            status=status,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["single", "batch", "length", "threads", "rows"])
    parser.add_argument("--reference-python", help="an interpreter that has dots-tts")
    parser.add_argument(
        "--model", type=Path, help="a PyTorch folder; if it does not exist, random weights are kept there"
    )
    parser.add_argument("--audio", help="a recording to use in place of the synthetic one")
    parser.add_argument("--items", type=int, default=8, help="edits in the batch; an H100 needs some 512")
    parser.add_argument("--slots", type=int)
    parser.add_argument("--precision", choices=["float32", "bfloat16"])
    parser.add_argument("--meanflow", action="store_true", help="make a MeanFlow checkpoint, run with 4 steps")
    parser.add_argument("--stages", action="store_true", help="run once more, timing each compiled program alone")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the benchmark itself")
    options = parser.parse_args()
    if options.reference_python:
        options.precision = options.precision or "float32"  # the same for both
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the reference shares the GPU
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if options.mode == "rows":
            time_rows(scratch)
        elif options.mode == "threads":
            time_threads(options)
        elif options.mode == "length":
            time_length(options, ensure_checkpoint(options, scratch))
        else:
            time_edits(options, ensure_checkpoint(options, scratch), scratch)


if __name__ == "__main__":
    main()
