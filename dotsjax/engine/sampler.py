"""Every sampler as one table of coefficients.

Each input to the DiT, and the finished patch, is a fixed linear mix of the noise draws and the velocities so far.
So one loop serves Euler, midpoint, RK4, MeanFlow and sCM.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from dotsjax.model.config import ModelConfig

# Butcher tableaus: the weights of each stage after the first, then those of the step. RK4 is the 3/8 rule.
_TABLEAUS: dict[str, list[list[float]]] = {
    "euler": [[1]],
    "midpoint": [[1 / 2], [0, 1]],
    "rk4": [[1 / 3], [-1 / 3, 1], [1, -1, 1], [1 / 8, 3 / 8, 3 / 8, 1 / 8]],
}


class SolverCoefficients(NamedTuple):
    """Row `i` of the weights mixes the input of evaluation `i`; the last row mixes the patch."""

    times: Float32[np.ndarray, "evaluations"]
    noise_weights: Float32[np.ndarray, "evaluations+1 draws"]
    velocity_weights: Float32[np.ndarray, "evaluations+1 evaluations"]


@dataclass(frozen=True, order=True)
class Sampler:
    """It determines the size of the DiT's cache, so only requests with equal samplers share a batch."""

    method: str  # a tableau, "meanflow" or "scm"
    step_count: int
    is_guided: bool

    @property
    def guidance_branch_count(self) -> int:
        return 2 if self.is_guided else 1

    @property
    def noise_sample_count(self) -> int:
        return 2 if self.method == "scm" else 1

    @property
    def evaluation_count(self) -> int:
        return self.step_count * len(self._tableau)

    @property
    def _tableau(self) -> list[list[float]]:
        return _TABLEAUS.get(self.method, _TABLEAUS["euler"])

    def compute_coefficients(self, config: ModelConfig) -> SolverCoefficients:
        if self.method == "scm" and config.sampling:
            times, mixes = _expand_consistency(config.sampling.tau_mid, config.fm_sigma)
        else:
            times, mixes = _expand_runge_kutta(self._tableau, self.step_count)
        return SolverCoefficients(
            *(
                part.astype(np.float32)
                for part in (times, mixes[:, : self.noise_sample_count], mixes[:, self.noise_sample_count :])
            )
        )


def _expand_runge_kutta(tableau: list[list[float]], step_count: int) -> tuple[np.ndarray, np.ndarray]:
    stage_count = len(tableau)
    mixes = np.zeros((step_count * stage_count + 1,) * 2)
    mixes[0, 0] = 1
    for start in range(0, step_count * stage_count, stage_count):
        for stage, weights in enumerate(tableau, start=1):
            mixes[start + stage] = mixes[start]
            mixes[start + stage, 1 + start : 1 + start + stage] = np.array(weights) / step_count
    return mixes[:-1, 1:].sum(axis=1), mixes


def _expand_consistency(middle_angle: float, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Two-step sCM: denoise, add fresh noise, denoise. Its angles are mapped to the flow's times and scale."""
    noises, velocities = np.split(np.eye(4), 2)
    times, mixes, denoised = [], [], np.zeros(4)
    for angle, noise, velocity in zip((math.pi / 2, middle_angle), noises, velocities, strict=True):
        cos, sin = math.cos(angle), math.sin(angle)
        scale, slope = sin + (1 - sigma) * cos, cos - (1 - sigma) * sin
        state = (cos * denoised + sin * noise) / scale
        denoised = (cos * scale - sin * slope) * state + sin / scale * velocity
        times.append(cos / scale)
        mixes.append(state)
    return np.array(times), np.array([*mixes, denoised])
