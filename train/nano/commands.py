"""Runs dotsjax's own commands, as a user would."""

import subprocess
import sys

JUDGE = "facebook/wav2vec2-base-960h"


def dotsjax(*arguments: object, statuses: tuple[int, ...] = (0,)) -> None:
    status = subprocess.run([sys.executable, "-m", "dotsjax", *map(str, arguments)], check=False).returncode
    if status not in statuses:
        sys.exit(status)
