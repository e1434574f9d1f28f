"""`dotsjax edit` and `dotsjax speak`."""

import argparse
import functools
import os
import stat
import sys
import time
from typing import Any

import numpy as np

from dotsjax.audio.io import read_audio
from dotsjax.audio.output import Destination, choose_output_format, encode_audio
from dotsjax.audio.sources import read_stream
from dotsjax.cli import flags
from dotsjax.cli.console import ProgressBar, print_status
from dotsjax.errors import InputError
from dotsjax.inference.requests import Edit, Request, Speak, get_input_audio
from dotsjax.inference.segments import split_into_segments
from dotsjax.storage.atomic import write_atomically
from dotsjax.storage.json_files import encode_json_line
from dotsjax.storage.ownership import OutputLayout
from dotsjax.storage.paths import as_path, resolve_path
from dotsjax.text.duration import estimate_speech_duration
from dotsjax.text.language import language_tag

_STANDARD_STREAM = "-"
# The user has not named this file, so it is replaced only if its header says that dotsjax wrote it.
_DEFAULT_OUTPUT, _SOFTWARE = "output.wav", "dotsjax"
_DEFAULT_LAYOUT = OutputLayout("", files={_DEFAULT_OUTPUT: rf"\ARIFF.{{4}}WAVE.{{0,200}}ISFT.{{4}}{_SOFTWARE}"})


def register(commands: Any) -> None:
    for name, request_type, summary in (("edit", Edit, "edit a recording"), ("speak", Speak, "speak a text")):
        parser = flags.add_command(commands, name, summary, functools.partial(run, request_type))
        parser.add_argument(
            "--output", help=f"the audio file to write or replace, or - for stdout (default: {_DEFAULT_OUTPUT})"
        )
        parser.add_argument("--format", help="wav, flac, mp3, ogg, opus or m4a (default: by --output; wav for stdout)")
        if request_type is Speak:
            parser.add_argument(
                "--dry-run", action="store_true", help="print a JSON line for each segment, and load no model"
            )
        flags.add_request_flags(parser, request_type, required=True)
        flags.add_model_flags(parser)


def _build_request(request_type: type[Request], arguments: argparse.Namespace) -> Request:
    """A pipe can be read only once, so the request holds its content."""
    fields = flags.request_fields(arguments, request_type)
    key = "source_audio" if request_type is Edit else "prompt_audio"
    if (path := fields.get(key)) == _STANDARD_STREAM:
        fields[key] = read_stream(sys.stdin.buffer)
    elif path and os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode):
        with open(path, "rb") as pipe:
            fields[key] = read_stream(pipe)
    return request_type(**fields)


def _get_destination(output: str | None, audio_format: str | None) -> Destination:
    if output is None:
        if audio_format:
            raise InputError("--format needs --output")
        try:
            _DEFAULT_LAYOUT.check_ownership(as_path("."))
        except InputError:
            raise InputError(
                f"{_DEFAULT_OUTPUT} was not written by dotsjax; name it or another file as --output"
            ) from None
        return _DEFAULT_OUTPUT
    if output not in (_STANDARD_STREAM, "/dev/stdout"):
        return output
    if sys.stdout.isatty():
        raise InputError("--output - writes audio to stdout, which is a terminal; redirect it to a file or a pipe")
    return sys.stdout.buffer


def _print_segments(request: Speak) -> None:
    text = request.text.strip()
    tag = language_tag(request.language, text)
    for index, segment in enumerate(split_into_segments(request, text)):
        seconds = round(estimate_speech_duration(segment), 2)
        line = {"index": index, "text": segment, "language_tag": tag or None, "expected_seconds": seconds}
        sys.stdout.buffer.write(encode_json_line(line))


def run(request_type: type[Request], arguments: argparse.Namespace) -> int:
    # The quickest checks come first, and all of them before any weight is read.
    request = _build_request(request_type, arguments)
    if isinstance(request, Speak) and arguments.dry_run:
        _print_segments(request)
        return 0
    destination, output_name = _get_destination(arguments.output, arguments.format), arguments.output or _DEFAULT_OUTPUT
    audio_format = choose_output_format(destination, arguments.subtype, arguments.format)
    if (recording := get_input_audio(request)) is not None:
        read_audio(recording)
        if isinstance(recording, str) and resolve_path(recording) == resolve_path(output_name):
            raise InputError(f"--output would overwrite the recording {recording}")

    started = time.perf_counter()
    model = flags.open_model(arguments)
    encode_audio(
        np.zeros(1, np.float32), model.sample_rate, audio_format, arguments.subtype
    )  # can this rate be written?
    segments = model.input_processor.estimate_segments(request, model.input_processor.process_request(request))
    expected_seconds = sum(segment.expected_patch_count for segment in segments) * model.config.patch_seconds
    with ProgressBar("loading the model") as progress_bar:
        model.get_replica()
        load_end_time, generated_seconds = time.perf_counter(), 0.0
        progress_bar.show("compiling and reading the request")

        def show_progress(seconds: float) -> None:
            nonlocal generated_seconds
            generated_seconds += seconds
            progress_bar.show(
                f"{generated_seconds:.1f} s of about {expected_seconds:.0f} s generated",
                generated_seconds,
                max(expected_seconds, generated_seconds + 0.5),
            )

        result = model.run(request, show_progress)
    compile_seconds = model.timing_stats.compile_seconds
    run_seconds = time.perf_counter() - load_end_time - compile_seconds
    if destination == _DEFAULT_OUTPUT and audio_format == "WAV":
        content = encode_audio(result.audio, result.sample_rate, audio_format, arguments.subtype, _SOFTWARE)
        write_atomically(_DEFAULT_OUTPUT, content)
    else:
        result.save(destination, arguments.subtype, format=audio_format)
    if result.stop_reason == "length":
        print_status(f"stopped at --max-generate-length {request.max_generate_length}, so the speech may be cut short")
    print_status(
        f"wrote {output_name}: {result.duration:.2f} s, stop_reason {result.stop_reason}; "
        f"load {load_end_time - started:.1f} s, compile {compile_seconds:.1f} s, run {run_seconds:.1f} s "
        f"(RTF {run_seconds / result.duration:.2f})"
    )
    return 0
