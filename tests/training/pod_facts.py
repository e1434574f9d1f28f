"""Prints what a preset's step looks like on its simulated pod. The number of devices needs a process of its own."""

import json
import re
import sys
from unittest import mock

import jax

from dotsjax.training.config import read_config
from dotsjax.training.resource_estimate import build_pod_step, estimate_resources, simulate_devices

config = read_config(sys.argv[1], sys.argv[2:])
simulate_devices(config.pod.chips)
step, _ = build_pod_step(config)
platform = {"splash": "tpu", "cudnn": "cuda"}[step.kernel]
cudnn = "jax._src.cudnn.fused_attention_stablehlo"
with (
    mock.patch(f"{cudnn}.check_cudnn_version", lambda: 91_000),
    mock.patch(f"{cudnn}.is_cuda_compute_capability_equal", lambda capability: capability == "9.0"),
    mock.patch(f"{cudnn}.check_compute_capability", lambda capability: float(capability) <= 9),
):
    calls = ["__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward", "CustomSPMDPartitioning"]
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(call) for call in calls]
    exported = jax.export.export(step.train, platforms=[platform], disabled_checks=unchecked)(
        *step.get_abstract_arguments(5)
    )
module = exported.mlir_module()
plan = estimate_resources(config)
shapes = re.findall(r"= (?:f32|bf16)\[([\d,]+)\]", plan.executable.as_text())
facts = {
    "devices": exported.nr_devices,
    "kernels": len(re.findall(r"custom_call @\"?(?:tpu_custom_call|__cudnn)", module)),
    # Splash sums each row of its output in float32, as a product over three batch axes.
    "wide_products": [
        line
        for line in re.findall(r"stablehlo\.dot_general.*", module)
        if re.search(r"xf32>(,|\) ->)", line) and "HIGHEST" not in line and "[0, 1, 2] x [0, 1, 2]" not in line
    ],
    "fits": plan.fits,
    "largest_replicated": max(x.size for x in jax.tree.leaves(step.abstract_state) if x.sharding.is_fully_replicated),
    "whole_weights": [
        n for n, x in step.abstract_state.weights.items() if x.size > 4e6 and ",".join(map(str, x.shape)) in shapes
    ],
}
print(json.dumps(facts))
