"""`warm_up` at its real pool size, where no other test's executables can stand in for one that it omits."""

import pytest

import dotsjax
from dotsjax import Edit, Speak
from dotsjax.inference.requests import MAX_PATCHES, MAX_TEXT_CHARACTERS
from dotsjax.runtime import compilation
from tests.support import make_recording, record_compilations

OPTIONS = {"num_steps": 1, "guidance_scale": 0}


@pytest.mark.slow
def test_after_warm_up_no_request_at_the_stated_limits_compiles(checkpoints):
    compilation._get_executable_cell.cache_clear()
    (model := dotsjax.load(checkpoints("flow"))).warm_up(**OPTIONS)
    requests = [
        Speak(text="a", max_generate_length=MAX_PATCHES, **OPTIONS),
        Speak(text="word " * (MAX_TEXT_CHARACTERS // 5), max_generate_length=2, **OPTIONS),
        Speak(text="Hi.", prompt_audio=make_recording(60), prompt_text="Hello.", max_generate_length=385, **OPTIONS),
        Edit(source_audio=make_recording(60, 1), instruction="a b", max_generate_length=385, **OPTIONS),
        *(Speak(text="a", max_generate_length=count, **OPTIONS) for count in range(4, 44, 4)),
    ]
    with record_compilations() as compilations:
        results = [*model.generate(requests), *model.generate(iter(requests[4:])), model.submit(requests[4]).result()]
        assert list(model.stream(requests[5]))
    assert {result.status for result in results} == {"ok"}
    assert compilations == []
