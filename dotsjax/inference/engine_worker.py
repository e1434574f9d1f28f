"""One replica's current engine, and the requests that it has taken from the dispatcher."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dotsjax.engine.config import EngineConfig
from dotsjax.engine.engine import Engine, EngineOutput, EngineStats
from dotsjax.engine.replica import Replica
from dotsjax.engine.request import EngineRequest
from dotsjax.errors import DeviceError, format_error


class QueuedRequest(NamedTuple):
    request_id: str
    request: EngineRequest
    config: EngineConfig
    on_output: Callable[[EngineOutput], None]


class EngineWorker:
    """It holds one engine at a time, so that two configs never compete for memory.

    The dispatcher's lock guards the public attributes. The methods run on the worker's thread, or while it has none.
    """

    def __init__(self, get_replica: Callable[[], Replica]) -> None:
        self.is_running = False
        self.config: EngineConfig | None = None
        self.requests: dict[str, QueuedRequest] = {}
        self.aborted_ids: list[str] = []
        self.overtake_count = 0  # requests taken ahead of an older one that needs another config
        self.stats = EngineStats()  # as of the last step
        self._get_replica = get_replica
        self._engine: Engine | None = None
        self._retired_steps = 0, 0

    def warm_up(self, config: EngineConfig) -> None:
        self._get_engine(config).warm_up()
        self._update_stats()

    def release_cache(self) -> None:
        self._retired_steps, self._engine = (self.stats.active_slot_steps, self.stats.total_slot_steps), None
        self._update_stats()

    def run_step(self, new_requests: Sequence[QueuedRequest], aborted_ids: Sequence[str]) -> list[EngineOutput]:
        """A failure ends every request in the engine with a `DeviceError`, and discards the engine."""
        assert self.config is not None
        try:
            engine = self._get_engine(self.config)
            for queued in new_requests:
                engine.add_request(queued.request_id, queued.request)
            for request_id in aborted_ids:
                engine.abort_request(request_id)
            outputs = engine.step()
        except Exception as cause:  # XLA's errors have no common base
            self.release_cache()
            return [EngineOutput(key, stop_reason="error", error=make_device_error(cause)) for key in self.requests]
        self._update_stats()
        return outputs

    def _get_engine(self, config: EngineConfig) -> Engine:
        if self._engine is None or self._engine.config != config:
            self.release_cache()
            self._engine = Engine(self._get_replica(), config)
        return self._engine

    def _update_stats(self) -> None:
        stats = self._engine.get_stats() if self._engine else EngineStats()
        self.stats = stats._replace(
            active_slot_steps=stats.active_slot_steps + self._retired_steps[0],
            total_slot_steps=stats.total_slot_steps + self._retired_steps[1],
        )


def make_device_error(cause: Exception) -> DeviceError:
    error = DeviceError(f"generation failed on the device: {format_error(cause)[:400]}")
    # Without its traceback, whose frames would keep the failed engine's pool allocated.
    error.__cause__ = cause.with_traceback(None)
    return error
