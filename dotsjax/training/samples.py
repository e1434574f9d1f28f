"""Audio from the weights in training, made by the ordinary engine on the first host."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from dotsjax.checkpoint.base import Checkpoint, DerivedCheckpoint
from dotsjax.checkpoint.run_checkpoint import read_trained_weight
from dotsjax.data.dataset import PreparedDataset
from dotsjax.errors import InputError
from dotsjax.inference.input_processor import InputProcessor
from dotsjax.inference.model import Model
from dotsjax.inference.requests import Edit, Request, Speak
from dotsjax.inference.result import Result
from dotsjax.training.config import TrainConfig
from dotsjax.training.objectives.base import Weights


def build_sample_requests(
    config: TrainConfig, initial_checkpoint: Checkpoint, dataset: PreparedDataset
) -> list[Request]:
    """Those of the config, checked now; or else a sentence of the corpus."""
    if not config.sample_every:
        return []
    processor, requests = InputProcessor(initial_checkpoint.config, initial_checkpoint.tokenizer), []
    texts = (text for text in dataset.iterate_texts(1) if "<" not in text)
    for index, fields in enumerate(config.samples or [{"text": next(texts, "Hello.")[:200]}]):
        try:
            request = (Edit if "instruction" in fields else Speak)(**fields)
            segment = processor.process_request(request).segments[0]
        except InputError as error:
            raise InputError(f"samples.{index}: {error}") from None
        # A model that has not learnt to stop must still give a sample.
        max_generate_length = request.max_generate_length or segment.prompt_patch_count + segment.max_new_patch_count
        requests.append(request.model_copy(update={"max_generate_length": max_generate_length}))
    return requests


class HostWeights:
    """The trained weights in the first host's memory. Every host must take part in making it."""

    def __init__(self, weights: Weights) -> None:
        self.shapes, self._arrays = {name: weight.shape for name, weight in weights.items()}, {}
        for name in sorted(weights):
            array = weights[name]
            if not array.is_fully_addressable:
                array = multihost_utils.process_allgather(array, tiled=True)
            if jax.process_index() == 0:
                self._arrays[name] = array

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        return {name: np.asarray(self._arrays[name]) for name in names}


def generate_samples(
    requests: Sequence[Request], initial_checkpoint: Checkpoint, trained: HostWeights, lora_scale: float, precision: str
) -> list[Result]:
    current = DerivedCheckpoint(
        initial_checkpoint.directory,
        lambda name: read_trained_weight(name, initial_checkpoint, trained, lora_scale),
        "in training",
    )
    model = Model(current, precision=precision, devices=jax.local_devices()[:1])
    try:
        return list(model.generate(requests, slots=1))
    finally:
        model.release_cache()  # the next training step needs the memory
