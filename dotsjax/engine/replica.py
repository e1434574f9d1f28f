"""One copy of the weights on its devices, with all that outlives an engine: executables and the encoder cache."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from dotsjax.audio.prepare import EDGE_SECONDS
from dotsjax.audio.waveform import MAX_SECONDS
from dotsjax.checkpoint.restore import replace_weights
from dotsjax.codec.decoder import AudioDecoder
from dotsjax.codec.encoder import AudioEncoder
from dotsjax.engine.config import ACCELERATOR_PROFILE, CPU_PROFILE, DeviceProfile, EngineConfig
from dotsjax.engine.encoder_cache import EncoderCache
from dotsjax.engine.functions import CoreFunctions
from dotsjax.engine.request import EngineRequest
from dotsjax.model.config import ModelConfig
from dotsjax.model.network import Network
from dotsjax.runtime.compilation import CompiledFunction, FlatModule, TimingStats


class Replica:
    def __init__(
        self,
        network: Network,
        config: ModelConfig,
        mesh: Mesh,
        timing_stats: TimingStats,
        profile: DeviceProfile | None = None,
    ) -> None:
        """`network` has unrolled layers. The default `profile` is that of the mesh's platform."""
        self.network, self.config, self.mesh = network, config, mesh
        self.profile = profile or (CPU_PROFILE if mesh.devices.flat[0].platform == "cpu" else ACCELERATOR_PROFILE)
        self.encoder = AudioEncoder(network, config, mesh, timing_stats, self.profile.encoder_chunk_frames)
        self.decoder = AudioDecoder(network, config, mesh, timing_stats)
        self.encoder_cache = EncoderCache(self.encoder)
        self._core, self._timing_stats = FlatModule(network.core), timing_stats
        self._core_functions: dict[tuple[EngineConfig, int], CoreFunctions] = {}

    def get_core_functions(self, config: EngineConfig, page_count: int) -> CoreFunctions:
        if (key := (config, page_count)) not in self._core_functions:
            self._core_functions[key] = CoreFunctions(
                self._core, self.config, self.mesh, self._timing_stats, self.profile, *key
            )
        return self._core_functions[key]

    def list_functions(
        self, config: EngineConfig, page_count: int, requests: Sequence[EngineRequest] | None = None
    ) -> list[CompiledFunction]:
        """Those that `requests` run together, or else all that any request can run; slowest to compile first."""
        core = self.get_core_functions(config, page_count)
        request_count = config.slot_count if requests is None else len(requests)
        batch_sizes = config.batch_sizes[: bisect.bisect_left(config.batch_sizes, request_count) + 1]
        functions: list[CompiledFunction] = [self.decoder.get_function(config.decoder_chunk_frames)]
        for size in batch_sizes:
            batch_functions = core.batch_functions[size]
            functions += [batch_functions.generate_patches] if size == config.slot_count else batch_functions
        functions.append(core.prefill_lm)
        if requests is None:
            functions += self.encoder.list_speaker_functions(MAX_SECONDS + 2 * EDGE_SECONDS + self.config.patch_seconds)
        elif any(request.use_speaker for request in requests):
            functions += self.encoder.list_speaker_functions()
        if requests is None or any(request.prompt_patch_count for request in requests):
            functions += [core.encode_patches, self.encoder.vae_function]
        if requests is None or any(request.history_patch_count > 1 for request in requests):
            functions += [core.prefill_dit, core.batch_functions[1].gather_slots]
        return [*functions, core.insert_slot, core.init_decode_state]

    def update_weights(self, weights: Mapping[str, Any]) -> None:
        """No engine of this replica may have a running request."""
        self.network = network = replace_weights(self.network, weights, self.mesh)
        self._core.set_module(network.core)
        self.encoder.set_network(network)
        self.decoder.set_network(network)
        if any(name.startswith(("encoder.", "speaker.")) for name in weights):
            self.encoder_cache.clear()
