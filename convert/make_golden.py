"""Remakes tests/golden: the reference's outputs for the cases in tests/cases.py.

python convert/make_golden.py REFERENCE_ENV/bin/python
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from convert.reference import Trace, run_reference, write_noise
from dotsjax.checkpoint.sources import open_checkpoint
from tests import cases


def reference_outputs(python: str, checkpoint: str, scratch: Path) -> tuple[dict[str, Trace], dict[str, list]]:
    """The traces of one checkpoint's cases, and the transcripts of some instructions."""
    directory, recordings = cases.write_checkpoint(checkpoint, scratch / checkpoint), cases.write_recordings(scratch)
    noise = write_noise(scratch / "noise.npz", open_checkpoint(directory).config)
    own = {name: case for name, case in cases.CASES.items() if case.checkpoint == checkpoint}
    requests = {name: {"request": case.request(recordings, noise), "trace": case.trace} for name, case in own.items()}
    instructions = cases.random_instructions(300, seed=0)
    traces, summary = run_reference(python, directory, requests, instructions=instructions)
    for trace in traces.values():
        del trace["seconds"]
    return traces, dict(zip(instructions, summary["transcripts"], strict=True))


def training_outputs(python: str, scratch: Path) -> Trace:
    """The reference's inputs, losses and gradients for one batch of utterances."""
    directory, recordings = cases.write_checkpoint("training", scratch / "training"), cases.write_recordings(scratch)
    rows = [row | {"audio": recordings / row["audio"]} for row in cases.TRAINING_ROWS]
    case = {"batches": [rows], "noise": write_noise(scratch / "noise.npz", open_checkpoint(directory).config)}
    return run_reference(python, directory, {"batch": case}, "reference_training.py")[0]["batch"]


def main(python: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for checkpoint in cases.CHECKPOINTS:
            traces, transcripts = reference_outputs(python, checkpoint, Path(scratch))
            for name, trace in traces.items():
                np.savez_compressed(cases.GOLDEN / f"{name}.npz", **trace)
        np.savez_compressed(cases.GOLDEN / "training.npz", **training_outputs(python, Path(scratch)))
    lines = (json.dumps([instruction, *rendered], ensure_ascii=False) for instruction, rendered in transcripts.items())
    (cases.GOLDEN / "transcripts.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
