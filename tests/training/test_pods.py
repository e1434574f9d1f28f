"""What can be held of a pod without one."""

import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from dotsjax import InputError
from dotsjax.runtime import sharding


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "chips"), [("v5e-256", 256), ("v5p-128", 64), ("v6e-64", 64), ("h100-8", 8)])
def test_a_preset_partitions_fits_and_exports_with_its_kernel(request, preset, chips):
    command = [sys.executable, "-m", "tests.training.pod_facts", f"configs/{preset}.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "rematerialization" not in done.stderr  # XLA's word for replicating an array to reshard it
    facts = json.loads(done.stdout)
    assert (facts["devices"], facts["fits"], facts["wide_products"]) == (chips, True, [])
    assert facts["kernels"] >= 6  # forward and backward, in three networks
    assert facts["largest_replicated"] < 4e6
    assert not facts["whole_weights"]  # nor their gradients, anywhere in the compiled step


@dataclass(frozen=True)
class Chip:
    id: int
    slice_index: int
    coords: tuple
    platform: str = "tpu"
    device_kind: str = "TPU v5 lite"
    core_on_chip: int = 0
    process_index: int = 0


def test_only_the_data_axis_crosses_slices(monkeypatch):
    monkeypatch.setattr(sharding, "_make_auto_mesh", lambda devices: devices)
    chips = [Chip(number, number % 2, (number // 2 % 4, number // 8, 0)) for number in range(32)]
    devices = sharding.make_training_mesh(chips, {"data": -1, "fsdp": 4, "tensor": 2})
    assert devices.shape == (4, 4, 2)
    assert [{chip.slice_index for chip in replica.flat} for replica in devices] == [{0}, {0}, {1}, {1}]
    with pytest.raises(InputError, match="data must be a multiple of 2"):
        sharding.make_training_mesh(chips, {"data": 1, "fsdp": -1, "tensor": 1})
