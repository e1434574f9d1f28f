"""Flags that several commands share."""

import argparse
from typing import TYPE_CHECKING, Any

from dotsjax.constants import ALIGNERS, ATTENTIONS, DEFAULT_MODEL, PRECISIONS, RECOGNIZER
from dotsjax.inference.requests import GenerationOptions

if TYPE_CHECKING:
    from dotsjax.inference.model import Model


def add_command(commands: Any, name: str, summary: str, run: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)
    return parser


def add_request_flags(parser: argparse.ArgumentParser, *kinds: type[GenerationOptions], required: bool) -> None:
    """A flag for each field of the requests, which also check the values."""
    fields = {name: field for kind in kinds for name, field in kind.model_fields.items()}
    group = parser.add_argument_group("request" if required else "defaults for the rows")
    for name, field in sorted(fields.items(), key=lambda item: item[0] in GenerationOptions.model_fields):
        bare: dict[str, Any] = {"nargs": "?", "const": "on"} if name == "use_xvector" else {}
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, required=required and field.is_required(), help=field.description, **bare)


def request_fields(arguments: argparse.Namespace, *kinds: type[GenerationOptions]) -> dict[str, Any]:
    names = [name for kind in kinds for name in kind.model_fields]
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def add_revision_flag(parser: Any) -> None:
    parser.add_argument("--revision", help="a branch, tag or commit of the Hub repository")


def add_device_flags(parser: Any) -> None:
    parser.add_argument(
        "--mesh", help="shard each copy of the weights, as in tensor=2 or fsdp=4 (default: whole copies)"
    )
    parser.add_argument("--attention", choices=ATTENTIONS, default="paged", help="plain reads a cache in one piece")


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    hosts = parser.add_argument_group("several hosts")
    hosts.add_argument("--coordinator", help="HOST:PORT of process 0, or auto on a TPU pod or under Slurm")
    hosts.add_argument("--num-processes", type=int)
    hosts.add_argument("--process-id", type=int)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_analysis_model_flags(parser: argparse.ArgumentParser) -> Any:
    analysis_models = parser.add_argument_group("analysis models, as Hub ids or directories")
    defaults = " and ".join(f"{name} for {language}" for language, name in ALIGNERS.items())
    analysis_models.add_argument("--aligner", help=f"a CTC model over letters (default: {defaults})")
    analysis_models.add_argument("--recognizer", default=RECOGNIZER, help="default: %(default)s")
    return analysis_models


def add_checkpoint_flags(parser: Any) -> None:
    parser.add_argument(
        "--model-name-or-path",
        "--model",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a Hub id; a PyTorch, dotsjax or run directory; or nano, the demonstration (default: %(default)s)",
    )
    add_revision_flag(parser)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_flags(group := parser.add_argument_group("model"))
    group.add_argument(
        "--precision", type=str.lower, choices=PRECISIONS, help="default: float32 on a CPU, else bfloat16"
    )
    add_device_flags(group)
    parser.add_argument(
        "--subtype", help="the output's sample format, such as FLOAT or PCM_24 (default for WAV: PCM_16)"
    )


def open_model(arguments: argparse.Namespace) -> "Model":
    """The model with its checkpoint checked and its weights not yet read."""
    from dotsjax.checkpoint.sources import open_checkpoint
    from dotsjax.inference.model import Model

    checkpoint = open_checkpoint(arguments.model_name_or_path, arguments.revision)
    return Model(checkpoint, precision=arguments.precision, mesh=arguments.mesh, attention=arguments.attention)
