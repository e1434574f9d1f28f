"""What can be checked without an accelerator, at the released size and on shapes alone."""

import dataclasses
import functools
import math
import re
from types import SimpleNamespace

import jax
import pytest

from dotsjax import Edit
from dotsjax.checkpoint.sizes import RELEASED
from dotsjax.engine.config import ACCELERATOR_PROFILE, EngineConfig, count_required_pages
from dotsjax.engine.memory import estimate_cache_bytes
from dotsjax.engine.replica import Replica
from dotsjax.engine.state import get_page_bytes
from dotsjax.inference.config_selector import ConfigSelector
from dotsjax.model.config import ModelConfig
from dotsjax.model.network import Network, map_weights
from dotsjax.runtime.compilation import TimingStats
from dotsjax.runtime.sharding import get_weight_sharding, make_mesh
from tests.engine.support import SAMPLER
from tests.support import make_recording

MODEL_CONFIG = ModelConfig.model_validate(RELEASED)
CONFIG = EngineConfig(SAMPLER, (8,), 61, 61, 61, pages_per_read=2, decoder_chunk_frames=64)


def make_abstract_replica(precision, profile=ACCELERATOR_PROFILE):
    mesh, network = make_mesh(jax.devices()), Network(MODEL_CONFIG, precision, unrolled=True)
    network = map_weights(lambda name, w: w.update(sharding=get_weight_sharding(mesh, name, w.shape)), network)
    return Replica(network, MODEL_CONFIG, mesh, TimingStats(), profile)


def list_products(function, platform):
    module = jax.export.export(function.jitted, platforms=[platform])(*function.abstract_arguments).mlir_module()
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", module)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.slow
def test_every_function_exports_with_its_stated_precision(platform):
    replica = make_abstract_replica("bfloat16")
    core = replica.get_core_functions(CONFIG, 61)
    for function in (
        core.batch_functions[8].generate_patches,
        core.encode_patches,
        core.prefill_lm,
        core.insert_slot,
        core.prefill_dit,
    ):
        assert (products := list_products(function, platform))
        assert all(re.search(r"xbf16>, tensor<\S*xbf16>\) -> tensor<\S*xf32>", product) for product in products)
    for function in (replica.encoder.vae_function, *replica.encoder.list_speaker_functions()):
        assert len(products := list_products(function, platform)) > 70
        assert all("HIGHEST" in product for product in products)
    assert len(list_products(replica.decoder.get_function(64), platform)) > 108


def test_float32_means_the_highest_precision_everywhere():
    replica = make_abstract_replica("float32")
    for function in (
        replica.get_core_functions(CONFIG, 61).batch_functions[8].generate_patches,
        replica.decoder.get_function(8),
    ):
        assert {"HIGHEST" in product for product in list_products(function, "tpu")} == {True}


@pytest.mark.parametrize("transposed_keys", [False, True])
@pytest.mark.slow
def test_the_compiled_step_copies_no_cache_and_no_weight(transposed_keys):
    profile = dataclasses.replace(ACCELERATOR_PROFILE, transposed_keys=transposed_keys)
    functions = make_abstract_replica("float32", profile).get_core_functions(CONFIG, 61)
    caches, executable = (
        jax.tree.leaves(functions.abstract_state[0]),
        functions.batch_functions[8].generate_patches.compile(),
    )
    text, memory = executable.as_text(), executable.memory_analysis()
    for cache in caches:
        shape = ",".join(map(str, cache.shape))
        operations = set(re.findall(rf"= f32\[{shape}\]\S* ([\w-]+)\(", text))
        assert "parameter" in operations
        assert not operations & {"copy", "transpose", "select", "concatenate"}
    assert memory.alias_size_in_bytes >= sum(4 * math.prod(cache.shape) for cache in caches)
    assert memory.temp_size_in_bytes < 400e6


@pytest.mark.parametrize(("gigabytes", "min_slot_count"), [(16, 4), (80, 32)])
def test_every_default_config_fits_the_chip(model, gigabytes, min_slot_count):
    replica, capacity = make_abstract_replica("bfloat16"), int(0.75 * gigabytes * 2**30)  # JAX's share of a GPU
    chip = SimpleNamespace(platform="tpu", memory_stats=lambda: {"bytes_limit": capacity})
    cache_bytes = estimate_cache_bytes(replica.network, replica.mesh, 1, chip)
    selector = ConfigSelector(functools.partial(get_page_bytes, replica.network.core), ACCELERATOR_PROFILE, cache_bytes)
    requests = [Edit(source_audio=make_recording(seconds), instruction="a b") for seconds in (60, 3, 8)]
    longest, *others = (model.input_processor.process_request(request).segments[0] for request in requests)
    longest = selector.limit_to_cache_capacity(longest)
    assert longest.max_new_patch_count > 1.5 * longest.expected_patch_count
    bulk_configs = [
        selector.choose_for_collection([longest, *others * 16], has_more_requests=True),
        selector.choose_for_iterator([longest]),
    ]
    assert min(config.slot_count for config in bulk_configs) >= min_slot_count
    for config in (*bulk_configs, selector.choose_for_call([longest]), *selector.mark_warm(SAMPLER)):
        state = replica.get_core_functions(config, config.max_page_count).abstract_state
        assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((replica.network, state))) < capacity - 1.5e9
        assert config.max_pages_per_slot >= count_required_pages(longest)
        assert config.batch_sizes == (config.slot_count,)  # in bfloat16 no shape depends on arrival times
