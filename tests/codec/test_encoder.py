import jax

from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.codec.encoder import AudioEncoder
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.runtime.compilation import TimingStats
from dotsjax.runtime.sharding import make_mesh


def test_batches_of_mixed_lengths_give_what_each_recording_gives_alone(model):
    single, recordings = (
        model.get_replica().encoder,
        [synthesize_test_audio(0.16 * patches, 16_000, patches) for patches in (3, 20, 9)],
    )
    batched = AudioEncoder(
        model.get_replica().network, model.config, make_mesh(jax.devices()[:1]), TimingStats(), 64, batch_size=2
    )
    features = [single.compute_prompt_features(samples) for samples in recordings]
    outputs = batched.encode_posteriors(recordings) + batched.encode_speakers(features)
    for actual, expected in zip(
        outputs, single.encode_posteriors(recordings) + single.encode_speakers(features), strict=True
    ):
        assert compute_relative_error(actual, expected) < 1e-5
