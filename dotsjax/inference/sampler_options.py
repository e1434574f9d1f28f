"""Maps a request's options to a sampler."""

import warnings

from dotsjax.engine.sampler import Sampler
from dotsjax.errors import InputError
from dotsjax.inference.requests import GenerationOptions
from dotsjax.model.config import ModelConfig

DEFAULT_GUIDANCE_SCALE = 1.2


def choose_sampler(config: ModelConfig, options: GenerationOptions) -> tuple[Sampler, float]:
    """The sampler and guidance scale for a request, by the checkpoint's config and never by its name."""
    if fixed := config.sampling:
        for name in ("ode_method", "num_steps", "guidance_scale"):
            if (value := getattr(options, name)) not in (None, required := getattr(fixed, name)):
                raise InputError(f"this checkpoint fixes {name} at {required}, so it cannot be {value}")
        return Sampler("scm" if fixed.solver == "scm" else "euler", fixed.num_steps, is_guided=False), 0.0
    if config.meanflow.enabled:
        return Sampler("meanflow", options.num_steps or 4, is_guided=False), 0.0
    guidance = DEFAULT_GUIDANCE_SCALE if options.guidance_scale is None else options.guidance_scale
    return Sampler(options.ode_method or "euler", options.num_steps or 10, is_guided=guidance != 0), guidance


def warn_of_ignored_options(sampler: Sampler, options: GenerationOptions) -> None:
    """The reference accepts these with MeanFlow, so we do too."""
    if sampler.method == "meanflow" and (options.guidance_scale or options.ode_method not in (None, "euler")):
        warnings.warn("MeanFlow has no use for guidance_scale or ode_method; ignoring them", stacklevel=1)
