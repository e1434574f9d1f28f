"""Encodes prompt audio in background threads, once for all requests that share a recording."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor

from dotsjax.codec.encoder import AudioEncoder, EncodedAudio
from dotsjax.engine.request import EngineRequest

CAPACITY = 256
_THREAD_COUNT = 2  # one computes features on the host while the other waits for the device


class EncoderCache:
    """A least-recently-used cache. Only the engine's thread calls it."""

    def __init__(self, encoder: AudioEncoder) -> None:
        self._encoder, self._executor = encoder, ThreadPoolExecutor(_THREAD_COUNT, "dotsjax-encoder")
        self._futures: collections.OrderedDict[tuple[bytes, bool, bool], Future[EncodedAudio]] = (
            collections.OrderedDict()
        )

    def prefetch_encoding(self, request: EngineRequest) -> None:
        if request.prompt_audio is None:
            return
        if (key := _get_key(request)) not in self._futures:
            self._futures[key] = self._executor.submit(
                self._encoder.encode_prompt, request.prompt_audio.samples, needs_posterior=key[1], needs_speaker=key[2]
            )
            if len(self._futures) > CAPACITY:
                self._futures.popitem(last=False)
        self._futures.move_to_end(key)

    def get_encoding(self, request: EngineRequest) -> EncodedAudio:
        """Waits for the encoder. A failure is raised and not cached."""
        if request.prompt_audio is None:
            return EncodedAudio()
        self.prefetch_encoding(request)
        if (future := self._futures[key := _get_key(request)]).exception():
            del self._futures[key]
        return future.result()

    def cancel_prefetches(self) -> None:
        for key in [key for key, future in self._futures.items() if not future.done() and future.cancel()]:
            del self._futures[key]

    def clear(self) -> None:
        self.cancel_prefetches()
        self._futures.clear()


def _get_key(request: EngineRequest) -> tuple[bytes, bool, bool]:
    assert request.prompt_audio is not None
    return request.prompt_audio.digest, request.prompt_patch_count > 0, request.use_speaker
