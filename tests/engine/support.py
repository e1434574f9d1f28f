import numpy as np

from dotsjax.engine.noise import Noise
from dotsjax.engine.request import EngineRequest
from dotsjax.engine.sampler import Sampler

SAMPLER = Sampler("euler", 10, is_guided=True)


def make_engine_request(token_count=8, max_patch_count=4, *, prompt_patch_count=0, expected_patch_count=1, **fields):
    """A request with lengths only, for code that runs no model."""
    defaults = {
        "tokens": np.zeros(token_count + prompt_patch_count, np.int32),
        "is_patch": np.arange(token_count + prompt_patch_count) >= token_count,
        "prompt_audio": None,
        "prompt_patch_count": prompt_patch_count,
        "is_continuation": False,
        "use_speaker": False,
        "expected_patch_count": min(expected_patch_count, max_patch_count),
        "max_new_patch_count": max_patch_count,
        "length_error_message": None,
        "sampler": SAMPLER,
        "guidance_scale": 1.2,
        "speaker_scale": 1.0,
        "noise": Noise(0),
    }
    return EngineRequest(**defaults | fields)
