import dataclasses

import jax
import numpy as np
import pytest

import dotsjax
from convert.stages import compute_core_errors
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.engine.config import CPU_PROFILE, EngineConfig
from dotsjax.engine.model_runner import ModelRunner
from dotsjax.engine.scheduler import Scheduler
from tests import cases
from tests.support import golden


@pytest.mark.parametrize("name", cases.CASES)
def test_the_waveform_equals_the_references(prepared, name):
    model, request = prepared(name)
    result = model.run(request)
    assert compute_relative_error(result.audio, golden(name)["waveform"]) < 2e-5
    assert result.stop_reason == ("stop" if name.startswith("stops") else "length")


@pytest.mark.parametrize("name", ["scm", "one_step"])
@pytest.mark.parametrize("option", [{"num_steps": 10}, {"guidance_scale": 1.2}, {"ode_method": "rk4"}])
def test_a_fixed_step_checkpoint_refuses_other_sampler_options(models, name, option):
    with pytest.raises(dotsjax.InputError, match=f"fixes {next(iter(option))}"):
        models(name).speak("hello", **option)


def test_meanflow_defaults_to_four_steps_and_warns_of_ignored_options(prepared):
    model, request = prepared("meanflow")
    with pytest.warns(UserWarning, match="no use for guidance_scale"):
        audio = model.run(request.model_copy(update={"num_steps": None, "guidance_scale": 1.2})).audio
    assert compute_relative_error(audio, golden("meanflow")["waveform"]) < 2e-5


def test_bfloat16_modules_stay_near_the_reference(models):
    errors = dict(
        compute_core_errors(
            models("flow", precision="bfloat16").get_replica().network.core, golden("speak_after_a_prompt")
        )
    )
    assert all(1e-5 < error < 1e-2 for error in errors.values()), errors


def test_bfloat16_follows_float32_step_by_step(models):
    """Whole waveforms diverge, so before each step the bfloat16 runner gets the float32 runner's state."""
    float32, bfloat16 = models("flow"), models("flow", precision="bfloat16")
    request = dotsjax.Speak(text="Good morning.", max_generate_length=24)
    (segment,) = float32.input_processor.process_request(request).segments
    config = EngineConfig(segment.sampler, (4,), 32, 32, 32, 1, 8)  # that of other tests with 4 slots
    exact, fast = runners = [ModelRunner(model.get_replica(), config) for model in (float32, bfloat16)]
    scheduler, errors = Scheduler(config, CPU_PROFILE), []
    scheduler.add_request("a", dataclasses.replace(segment, is_streaming=True))
    for _ in range(24):
        schedule, patches = scheduler.schedule_step(), []
        for runner in runners:
            runner.reserve_pages(schedule.pool_page_count)
            runner.prefill(schedule.prefill_chunks)
            patches.append(runner.generate_patches(schedule)[0].patches)
        scheduler.record_patches(scheduler.running["a"], 1)
        errors.append(compute_relative_error(*patches[::-1]))
        states = (fast.pool, fast.slots), (exact.pool, exact.slots)
        fast.pool, fast.slots = jax.tree.map(lambda old, new: new.astype(old.dtype).copy(), *states)
    assert 1e-5 < np.min(errors) <= np.max(errors) < 3e-2
