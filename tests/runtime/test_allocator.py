import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource, sys
sys.modules.update(libtpu=None, jax_plugins=None)  # as in an install for the CPU
from dotsjax.runtime.allocator import disable_malloc_trim
if sys.argv[1] == "kept":
    disable_malloc_trim()
import jax
step = jax.jit(lambda x: (jax.lax.optimization_barrier(x + jax.numpy.zeros(2**24)) * 2)[0])
for number in range(48):
    if number == 16:  # the heap may grow a few times before a freed block fits again
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step(1.0).block_until_ready()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_later_steps_reuse_their_scratch_memory():
    kept, plain = (int(subprocess.check_output([sys.executable, "-c", SCRIPT, how])) for how in ("kept", "plain"))
    assert kept < plain / 4
