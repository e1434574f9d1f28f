"""A disk that fills gives one line of error. A limit on file size stands in for it, and needs no privileges."""

import subprocess
import sys

import pytest

from tests.support import read_metrics

LIMITED_MAIN = """
import resource, sys
import jax
from dotsjax.cli.main import main
jax.config.update("jax_persistent_cache_min_entry_size_bytes", 1 << 40)  # the cache is on another disk
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]), resource.RLIM_INFINITY))
sys.exit(main(sys.argv[2:]))
"""


def run_with_size_limit(max_file_bytes, *arguments):
    command = [sys.executable, "-c", LIMITED_MAIN, *map(str, (max_file_bytes, *arguments))]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    return process.returncode, process.stderr.splitlines()


@pytest.mark.parametrize("name", ["convert", "export"])
def test_a_failed_conversion_prints_one_line_and_leaves_nothing(name, checkpoints, tmp_path):
    status, lines = run_with_size_limit(60_000, name, checkpoints("flow"), tmp_path / "out")
    assert (status, len(lines), list(tmp_path.iterdir())) == (1, 1, []), lines
    assert lines[0].startswith("dotsjax: error: cannot write ")
    assert lines[0].endswith(": File too large")


@pytest.mark.slow
def test_a_failed_save_prints_one_line_and_the_run_resumes(command, training_config, tmp_path):
    arguments = "train", training_config, "--output-dir", tmp_path
    assert command(*arguments, "--steps", 2)[0] == 0
    status, lines = run_with_size_limit(20_000, *arguments)
    assert (status, [line for line in lines if not line.startswith("dotsjax: ")]) == (1, [])
    assert lines[-1] == f"dotsjax: error: cannot write {tmp_path}/checkpoints/4: File too large"
    assert "resuming after step 2" in command(*arguments)[1]
    assert [line["step"] for line in read_metrics(tmp_path)] == list(range(1, 9))
