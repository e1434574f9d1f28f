"""`dotsjax train`."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from dotsjax.cli import flags
from dotsjax.cli.console import ProgressBar, print_info_logs, print_status
from dotsjax.errors import InputError
from dotsjax.runtime.allocator import disable_malloc_trim
from dotsjax.runtime.distributed import initialize_distributed

if TYPE_CHECKING:
    from dotsjax.training.config import TrainConfig


def register(commands: Any) -> None:
    parser = flags.add_command(commands, "train", "train on prepared data, resuming earlier runs", run)
    parser.add_argument("config", help="a YAML file, or a preset such as lora, smoke or v5e-256")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as optimizer.learning_rate=1e-4")
    parser.add_argument("--output-dir", help="the run directory")
    parser.add_argument("--model-name-or-path", "--model", metavar="MODEL", help="the same as model.checkpoint=MODEL")
    parser.add_argument("--steps", type=flags.positive, help="stop after this step, leaving the schedule as it is")
    parser.add_argument("--plan", action="store_true", help="print memory and FLOPs for the config's pod, and stop")
    flags.add_host_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.plan and arguments.output_dir is None:
        raise InputError("give --output-dir, or --plan")
    from dotsjax.training.config import read_config

    model = arguments.model_name_or_path
    model_override = [f"model.checkpoint={json.dumps(model, ensure_ascii=False)}"] if model else []
    config = read_config(arguments.config, [*arguments.overrides, *model_override])
    if arguments.plan:
        return _print_plan(config)
    disable_malloc_trim()
    host_index, _ = initialize_distributed(
        arguments.coordinator, arguments.num_processes, arguments.process_id, keep_connected=True
    )
    from dotsjax.training.trainer import train

    if host_index == 0:
        print_info_logs()
    last_step = arguments.steps or config.steps
    with ProgressBar("loading and compiling") as progress_bar:

        def show_progress(metrics: dict[str, Any]) -> None:
            speed = f"{3600 * metrics['audio_hours_per_second']:.1f} audio s/s"
            progress_bar.show(
                f"step {metrics['step']}/{last_step}, loss {metrics['loss']:.4f}, {speed}", metrics["step"], last_step
            )

        result = train(config, arguments.output_dir, steps=last_step, on_progress=show_progress)
    if result.signal:
        print_status(f"stopped by a signal, and saved step {result.step}; the same command resumes")
        return 128 + result.signal
    print_status(f"{arguments.output_dir} is at step {result.step}")
    return 0


def _print_plan(config: "TrainConfig") -> int:
    from dotsjax.training.resource_estimate import estimate_resources, simulate_devices

    simulate_devices(config.pod.chips)
    with ProgressBar(f"compiling for {config.pod.chips} simulated chips"):
        plan = estimate_resources(config)
    step, chip, size = plan.step, plan.chip, plan.step.row_size
    lengths = "from the data" if plan.from_data else "assumed; set data.sources to measure them"
    mesh = ", ".join(f"{axis}={count}" for axis, count in step.mesh.shape.items())
    min_seconds = plan.flops / (config.pod.chips * chip.tflops * 1e12)
    patch_counts = f"{size.input_patch_count} input and {size.target_patch_count} target patches"
    weight_count = sum(weight.size for weight in step.abstract_state.weights.values())
    lines = {
        "Pod": f"{config.pod.chips} x {config.pod.chip}, mesh {mesh}",
        "Trained weights": f"{weight_count:,}, computed in {step.precision}",
        "Row": f"{size.tokens} tokens, {patch_counts} (lengths {lengths})",
        "Step": f"{config.rows} rows in {config.accumulation} parts, {plan.audio_hours:.2f} hours of target audio",
        "FLOPs per step": f"{plan.flops:.3g}, or {min_seconds:.2f} s at 100% MFU",
        "State per chip": f"{plan.state_bytes / 1e9:.2f} GB",
        "Memory per chip": f"{plan.total_bytes / 1e9:.2f} GB of {chip.memory_gb:g} GB, by the CPU compiler's estimate",
    }
    print(*(f"{name:16} {line}" for name, line in lines.items()), sep="\n")
    if not plan.fits:
        print_status("it does not fit: set remat=full, or raise mesh.fsdp or accumulation, or lower data.row_patches")
    return 0 if plan.fits else 1
