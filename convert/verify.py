"""Runs dotsjax and the PyTorch reference on the same noise in true float32, and prints every stage's error.

python convert/verify.py --reference-python REFERENCE_ENV/bin/python --source-audio in.wav --instruction '...'
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import dotsjax
from convert.reference import default_python, run_reference, write_noise
from convert.stages import compute_stage_errors
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.checkpoint.torch_checkpoint import TorchCheckpoint
from dotsjax.cli import flags
from dotsjax.constants import DEFAULT_MODEL
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.errors import format_error

STAGE_BOUND, WAVEFORM_BOUND = 1e-4, 1e-3
PATCHES = 24


def verify(options: argparse.Namespace, scratch: Path) -> bool:
    kind = dotsjax.Edit if options.text is None else dotsjax.Speak
    fields = flags.request_fields(options, dotsjax.Edit, dotsjax.Speak)
    request = kind(**fields)
    checkpoint = open_checkpoint(options.model_name_or_path, options.revision)
    model, directory = dotsjax.Model(checkpoint, precision="float32"), checkpoint.directory
    if not isinstance(checkpoint, TorchCheckpoint):
        dotsjax.export(directory, directory := scratch / "exported")

    prompt_patch_count = model.input_processor.process_request(request).segments[0].prompt_patch_count
    fields = {"max_generate_length": prompt_patch_count + PATCHES} | {name: getattr(request, name) for name in fields}
    fields.setdefault("noise", str(write_noise(scratch / "noise.npz", model.config, fields.pop("seed", 0))))
    request = kind(**fields)
    (segment,) = model.input_processor.process_request(request).segments
    # The reference has another default for MeanFlow's steps, and does not compile doteBench's XML.
    reference_request = {name: value for name, value in fields.items() if name != "seed"} | {
        "num_steps": segment.sampler.step_count
    }
    if isinstance(request, dotsjax.Edit):
        reference_request["instruction"] = request.get_transcripts()[0].model_text

    print("running the reference, then dotsjax", file=sys.stderr)
    # Its cached path is much faster, but knows only Euler.
    cached = segment.sampler.evaluation_count == segment.sampler.step_count
    cases = {"case": {"request": reference_request, "trace": True}}
    trace = run_reference(options.reference_python, directory, cases, optimize=cached)[0]["case"]
    errors = [(name, error, STAGE_BOUND) for name, error in compute_stage_errors(model.get_replica(), segment, trace)]
    audio = model.run(request).audio
    errors.append(("whole generation", compute_relative_error(audio, trace["waveform"]), WAVEFORM_BOUND))
    print(f"{'stage':26}relative L2")
    for name, error, bound in errors:
        print(f"{name:26}{error:.1e}" + ("" if error <= bound else f"  ABOVE {bound:.0e}"))
    print(f"samples: {len(audio)} from dotsjax, {len(trace['waveform'])} from the reference")
    return all(error <= bound for _, error, bound in errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reference-python", default=default_python(), help="an interpreter that has dots-tts")
    parser.add_argument("--model-name-or-path", "--model", default=DEFAULT_MODEL)
    flags.add_revision_flag(parser)
    flags.add_request_flags(parser, dotsjax.Edit, dotsjax.Speak, required=False)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return 0 if verify(parser.parse_args(), Path(scratch)) else 1
    except (dotsjax.DotsError, OSError) as error:
        print(f"error: {format_error(error)}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
