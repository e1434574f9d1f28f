"""Ahead-of-time compilation for fixed shapes, so that every compilation is explicit and timed."""

import collections
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Mesh

from dotsjax.runtime.sharding import get_replicated_sharding
from dotsjax.storage.paths import get_cache_directory

_MAX_SHARED_EXECUTABLE_COUNT = 512


def use_compilation_cache() -> None:
    """Enable JAX's persistent cache, unless the user has already chosen its directory."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        except OSError:
            return  # a read-only home directory only costs compile time
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


class TimingStats:
    """Load and compile time. If `stage_seconds` is set, functions run one at a time and their times are added to it."""

    def __init__(self) -> None:
        self.load_seconds = self.compile_seconds = 0.0
        self.compilation_count = 0
        self.stage_seconds: collections.defaultdict[str, float] | None = None
        self.profiling_lock, self._lock = threading.Lock(), threading.Lock()
        self._last_compilation_end, self._start_times = 0.0, list[float]()

    @contextlib.contextmanager
    def measure_compilation(self) -> Iterator[None]:
        """Adds wall time: an interval in which several compilations overlap counts once."""
        with self._lock:
            self._start_times.append(start := time.perf_counter())
        try:
            yield
        finally:
            with self._lock:
                end = time.perf_counter()
                self.compile_seconds += end - max(min(self._start_times), self._last_compilation_end)
                self.compilation_count, self._last_compilation_end = self.compilation_count + 1, end
                self._start_times.remove(start)


class FlatModule[Module]:
    """A module and its flattened weights. Flattening takes milliseconds, so it is not repeated for each call."""

    def __init__(self, module: Module) -> None:
        self.set_module(module)

    def set_module(self, module: Module) -> None:
        """Functions that were compiled for this object use the new weights from their next call."""
        self.module = module
        self.weights, self.structure = jax.tree.flatten(module)


class _ExecutableCell:
    def __init__(self) -> None:
        self.executable: jax.stages.Compiled | None = None
        self.lock = threading.Lock()


@functools.lru_cache(_MAX_SHARED_EXECUTABLE_COUNT)
def _get_executable_cell(signature: Hashable) -> _ExecutableCell:
    return _ExecutableCell()


class CompiledFunction:
    """`function(module, *arguments)` for arguments shaped like `examples`.

    With `donate_state`, the first argument is updated in place. Arguments and results that have no sharding are
    replicated over `mesh`. Instances with the same code, `static_key`, module structure and shapes share one
    executable, across engine configs and models. So `static_key` must stand for all that `function` closes over.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        module: FlatModule[Any],
        mesh: Mesh,
        timing_stats: TimingStats,
        *examples: Any,
        static_key: Hashable = None,
        donate_state: bool = False,
        out_shardings: Any = None,
    ) -> None:
        self.name, self._module, self._timing_stats = function.__name__, module, timing_stats
        replicated, structure = get_replicated_sharding(mesh), module.structure

        def call_flattened(weights: list[jax.Array], *arguments: Any) -> Any:
            return function(jax.tree.unflatten(structure, weights), *arguments)

        def to_abstract(array: Any) -> jax.ShapeDtypeStruct:
            sharding = getattr(array, "sharding", None) or replicated
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        call_flattened.__name__, out_shardings = self.name, out_shardings or replicated
        self.abstract_arguments = jax.tree.map(to_abstract, (module.weights, *examples))
        self.jitted = jax.jit(call_flattened, donate_argnums=(1,) if donate_state else (), out_shardings=out_shardings)
        leaves, layout = jax.tree.flatten((self.abstract_arguments, out_shardings))
        self._cell = _get_executable_cell((function.__code__, static_key, structure, donate_state, layout, *leaves))

    @property
    def executable(self) -> jax.stages.Compiled | None:
        return self._cell.executable

    def compile(self) -> jax.stages.Compiled:
        with self._cell.lock:
            if self._cell.executable is None:
                with self._timing_stats.measure_compilation():
                    self._cell.executable = self.jitted.lower(*self.abstract_arguments).compile()
            return self._cell.executable

    def __call__(self, *arguments: Any) -> Any:
        executable = self.executable or self.compile()
        if (stage_seconds := self._timing_stats.stage_seconds) is None:
            return executable(self._module.weights, *arguments)
        with self._timing_stats.profiling_lock:
            start = time.perf_counter()
            results = jax.block_until_ready(executable(self._module.weights, *arguments))
            stage_seconds[self.name] += time.perf_counter() - start
        return results


def compile_functions(functions: Iterable[CompiledFunction]) -> None:
    """Compile in parallel those that have no executable yet."""
    if missing := [function for function in functions if function.executable is None]:
        with ThreadPoolExecutor(os.cpu_count()) as executor:
            list(executor.map(CompiledFunction.compile, missing))
