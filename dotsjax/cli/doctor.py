"""`dotsjax doctor`."""

import argparse
import itertools
from typing import Any

from dotsjax.cli import flags
from dotsjax.cli.console import print_status


def register(commands: Any) -> None:
    summary = "list the devices and check their arithmetic against float32 on the CPU"
    flags.add_device_flags(flags.add_command(commands, "doctor", summary, run))


def run(arguments: argparse.Namespace) -> int:
    from dotsjax.diagnostics.attention import run_attention_checks
    from dotsjax.diagnostics.inference import allow_cpu, describe_devices, run_checks

    allow_cpu()
    print(*describe_devices(), sep="\n", flush=True)
    failures = 0
    plain = arguments.attention == "plain"
    for check in itertools.chain(run_checks(arguments.mesh, arguments.attention), run_attention_checks(is_plain=plain)):
        failures += not check.passed
        verdict = "ok" if check.passed else "FAILED"
        print(f"{verdict:6} {check.name}: error {check.error:.1e} (bound {check.bound:.0e})", flush=True)
    if failures:
        print_status(
            f"{failures} checks failed; try --attention plain here, and generate or train with the options that pass"
        )
    return 1 if failures else 0
