import functools

import pytest

from dotsjax.checkpoint.sizes import RELEASED
from dotsjax.engine.config import ACCELERATOR_PROFILE, count_required_pages
from dotsjax.engine.state import get_page_bytes
from dotsjax.inference.config_selector import ConfigSelector
from dotsjax.model.config import ModelConfig
from dotsjax.model.network import Network
from tests.engine.support import SAMPLER, make_engine_request

CORE = Network(ModelConfig.model_validate(RELEASED), "bfloat16").core
SHORT, LONG = (make_engine_request(50, count, expected_patch_count=count // 2) for count in (60, 4096))


def make_selector(**options):
    return ConfigSelector(functools.partial(get_page_bytes, CORE), ACCELERATOR_PROFILE, 44 << 30, **options)


def list_choices(selector, segment):
    """Those of `edit`, `submit`, and `generate` on a list and on an iterator."""
    return [
        selector.choose_for_call([segment]),
        selector.choose_for_call([segment], is_blocking=False),
        selector.choose_for_collection([segment] * 500),
        selector.choose_for_iterator([segment]),
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(1,), (8,), (64,), (64,)]),
        ({"is_float32": True}, [(1, 2, 4, 8), (1, 2, 4, 8), (64,), (64,)]),
        ({"slot_count": 3}, [(3,)] * 4),
    ],
)
def test_only_float32_has_a_batch_size_that_follows_the_load(options, expected):
    assert [config.batch_sizes for config in list_choices(make_selector(**options), SHORT)] == expected


@pytest.mark.parametrize("options", [{}, {"is_float32": True}, {"slot_count": 1}, {"use_plain_attention": True}])
def test_after_warm_up_every_choice_is_a_warm_config_and_single_calls_share_one(options):
    warm_configs = (selector := make_selector(**options)).mark_warm(SAMPLER)
    for segment in (SHORT, LONG):
        choices = [
            *list_choices(selector, segment),
            selector.choose_for_call([segment] * 40),
            selector.choose_for_call([segment] * 40, is_streaming=True),
            selector.choose_for_collection([segment] * 2, has_more_requests=True),
        ]
        assert set(choices) <= set(warm_configs)
        assert choices[0] == choices[1] == warm_configs[-1]
        assert min(config.max_pages_per_slot for config in choices) >= count_required_pages(segment)
    assert all(config.min_page_count == config.max_page_count for config in warm_configs)


def test_a_window_keeps_the_previous_config_unless_a_segment_does_not_fit_it():
    first = (selector := make_selector()).choose_for_collection([SHORT] * 4, 2)
    assert selector.choose_for_collection([SHORT], 2, previous=first) is first
    assert selector.choose_for_collection([LONG], 2, previous=first).max_pages_per_slot >= 256
