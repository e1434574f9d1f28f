"""The dispatcher's policy, on fake engines."""

import collections
import threading

import pytest

from dotsjax.engine.config import EngineConfig
from dotsjax.engine.engine import EngineOutput, EngineStats
from dotsjax.inference import engine_worker
from dotsjax.inference.dispatcher import Dispatcher
from dotsjax.inference.engine_worker import QueuedRequest
from tests.engine.support import SAMPLER, make_engine_request

FIRST, SECOND = (EngineConfig(SAMPLER, (2,), 8, 8, 8, 1, frame_count) for frame_count in (8, 16))


class FakeReplicas(list):
    def get_replica(self, index):
        return self[index]


@pytest.fixture
def run_requests(monkeypatch):
    """Returns the replica and the request id of each output, in order. A step finishes one batch."""

    def run(configs, replica_count=1):
        finished, barrier, started = [], threading.Barrier(min(replica_count, -(-len(configs) // 2))), set()

        class FakeEngine:
            def __init__(self, replica, config):
                self.replica, self.config, self.request_ids = replica, config, []

            def add_request(self, request_id, _):
                self.request_ids.append(request_id)

            def step(self):
                if self.replica not in started:
                    started.add(self.replica)
                    barrier.wait(60)
                batch, self.request_ids = self.request_ids[:2], self.request_ids[2:]
                finished.extend((self.replica, int(request_id)) for request_id in batch)
                return [EngineOutput(request_id, stop_reason="stop") for request_id in batch]

            def get_stats(self):
                return EngineStats(pool_page_count=8)

        monkeypatch.setattr(engine_worker, "Engine", FakeEngine)
        dispatcher, outputs = Dispatcher(FakeReplicas(range(replica_count))), []
        request = make_engine_request()
        dispatcher.add_requests(QueuedRequest(str(i), request, c, outputs.append) for i, c in enumerate(configs))
        dispatcher.wait_until_idle()
        assert sorted(int(output.request_id) for output in outputs) == list(range(len(configs)))
        return finished, dispatcher

    return run


def test_alternating_configs_are_grouped(run_requests):
    finished, _ = run_requests([FIRST, SECOND] * 5)
    assert [index for _, index in finished] == [0, 2, 4, 6, 8, 1, 3, 5, 7, 9]


def test_a_request_for_another_config_is_not_starved(run_requests):
    finished, _ = run_requests([FIRST, SECOND, *[FIRST] * 200])
    assert finished.index((0, 1)) == 17


@pytest.mark.parametrize(("request_count", "expected"), [(2, {0: 2}), (4, {0: 2, 1: 2}), (6, {0: 2, 1: 2, 2: 2})])
def test_a_replica_starts_only_for_requests_that_have_no_slot(run_requests, request_count, expected):
    finished, _ = run_requests([FIRST] * request_count, replica_count=3)
    assert collections.Counter(replica for replica, _ in finished) == expected


def test_an_idle_pool_is_released_when_another_model_runs(run_requests):
    _, first = run_requests([FIRST])
    assert first.get_stats().pool_page_count == 8
    _, second = run_requests([FIRST])
    assert (first.get_stats().pool_page_count, second.get_stats().pool_page_count) == (0, 8)
