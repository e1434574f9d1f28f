"""Joins the hosts of a job through `jax.distributed`."""

import functools
import json
import zlib
from typing import Any

from dotsjax.errors import DotsError, InputError, format_error

AUTO = "auto"
_BARRIER_TIMEOUT_SECONDS = 2 * 3600
_LOOPBACK = ("localhost:", "127.", "[::1]:")


def initialize_distributed(
    coordinator: str | None, num_processes: int | None, process_id: int | None, *, keep_connected: bool = False
) -> tuple[int, int]:
    """This host's index and the number of hosts. `coordinator` is host:port, or "auto" on a TPU pod or under Slurm.

    Without `keep_connected`, hosts disconnect once their devices are initialized, so that none waits for another or
    fails with it.
    """
    if coordinator is None and num_processes is None and process_id is None:
        return 0, 1
    if coordinator != AUTO and (not coordinator or process_id is None or not 0 <= process_id < (num_processes or 0)):
        raise InputError(
            "give --coordinator auto, or --coordinator HOST:PORT with --num-processes N and --process-id 0..N-1"
        )
    import jax

    is_loopback = bool(coordinator and coordinator.startswith(_LOOPBACK))
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    if not keep_connected:
        jax.config.update("jax_cpu_collectives_implementation", None)  # hosts exchange nothing, so open no port for it
    elif is_loopback:
        from jaxlib import _jax

        # JAX has no option for this, and would listen at whatever the machine's name resolves to.
        _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    try:
        if coordinator == AUTO:
            jax.distributed.initialize(num_processes=num_processes, process_id=process_id)
        else:
            # Detection would ask a cloud metadata server, and the default binding is every interface.
            jax.distributed.initialize(
                coordinator,
                num_processes,
                process_id,
                cluster_detection_method="deactivate",
                coordinator_bind_address=coordinator if is_loopback else None,
            )
        topology = jax.process_index(), jax.process_count()
        if not keep_connected:
            jax.distributed.shutdown()
    except (RuntimeError, ValueError) as error:
        raise DotsError(f"cannot join the other hosts: {format_error(error)[:300]}") from error
    return topology


def wait_at_barrier(barrier_name: str) -> None:
    """Hosts take unequal time to download and compile, and a collective would not wait long for the slowest."""
    import orbax.checkpoint as ocp

    ocp.multihost.get_barrier_sync_fn()(key=f"dotsjax-{barrier_name}", timeout_ms=_BARRIER_TIMEOUT_SECONDS * 1000)


def do_hosts_agree(barrier_name: str, value: Any) -> bool:
    """Whether every host passed an equal `value`, which must serialize to JSON."""
    import jax
    import numpy as np
    from jax.experimental import multihost_utils

    wait_at_barrier(barrier_name)
    checksum = np.uint32(zlib.crc32(json.dumps(value, sort_keys=True).encode()))
    return jax.process_count() == 1 or bool((multihost_utils.process_allgather(checksum) == checksum).all())
