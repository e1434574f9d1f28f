"""The checkpoints and requests on which dotsjax is compared with the reference. All come from seeds."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.checkpoint.random_weights import NEVER_STOP, write_random_checkpoint
from dotsjax.checkpoint.sizes import RELEASED, TINY, merged

GOLDEN = Path(__file__).parent / "golden"
WORDS = "hello brave small world good morning 你好 世界"
# "stops" would end on a prompt's repeated patch, if it were asked there.
STOP_BIASES = {"stops": 1.5, "stops_late": 0.19}

SIZES = {
    "flow": TINY,
    "stops": TINY,
    "meanflow": merged(TINY, {"meanflow": {"enabled": True}, "a_key_we_do_not_know": [1, 2]}),
    "scm": merged(TINY, {"sampling": {"solver": "scm", "num_steps": 2, "tau_mid": 1.1}, "fm_sigma": 0.05}),
    "one_step": merged(TINY, {"meanflow": {"enabled": True}, "sampling": {"solver": "flow_matching", "num_steps": 1}}),
    # Every layer of the released VAE, narrowed.
    "deep_vae": merged(
        TINY,
        {
            "vocoder": RELEASED["vocoder"]
            | {"latent_dim": 8, "upsample_initial_channel": 128, "downsample_channels": [12, 8, 8, 8, 12, 12, 16]}
        },
    ),
    # Every switch that the released config leaves the other way.
    "other": merged(
        TINY,
        {
            "latent_dim": 6,
            "patch_size": 6,
            "PatchEncoder": {"num_layers": 1, "num_heads": 2, "hidden_size": 24, "norm_layer": "LayerNorm"},
            "DiT": {"num_layers": 3, "num_heads": 5, "hidden_size": 40, "norm_layer": "LayerNorm", "qkv_bias": True},
            "vocoder": {
                "sample_rate": 24_000,
                "latent_dim": 6,
                "mi_num_layers": 1,
                "resblock": "2",
                "resblock_kernel_sizes": [3, 5],
                "resblock_dilation_sizes": [[1, 3], [2, 4]],
                "activation": "snake",
                "snake_logscale": False,
                "use_bias_at_final": True,
                "use_tanh_at_final": True,
                "num_encoder_lookahead": 0,
                "num_decoder_lookahead": 1,
            },
            "llm": {
                "num_hidden_layers": 3,
                "num_key_value_heads": 3,
                "rope_theta": 500.0,
                "tie_word_embeddings": False,
            },
        },
    ),
    "stops_late": TINY,
    "training": merged(TINY, {"fm_sigma": 0.05, "PatchEncoder": {"dropout": 0.1}}),
}
SEEDS = {name: seed for seed, name in enumerate(SIZES)} | {"stops_late": 10}

# Seconds, sample rate and channels.
RECORDINGS = {
    "short": (0.4, 16_000, 1),
    "medium": (3.1, 16_000, 1),
    "long": (10.5, 16_000, 1),
    "stereo": (0.5, 44_100, 2),
    "telephone": (0.5, 8_000, 1),
}


@dataclass(frozen=True)
class Case:
    checkpoint: str
    fields: dict
    trace: bool = False

    def request(self, recordings, noise):
        """The request's fields, with real paths."""
        paths = {key: str(recordings / f"{name}.wav") for key, name in self.fields.items() if key.endswith("_audio")}
        return self.fields | paths | {"noise": str(noise)}


def edit(recording, patches, instruction='Hello <sub targ="small">brave</sub> world.', **options):
    return {"source_audio": recording, "instruction": instruction, "max_generate_length": patches} | options


def speak(patches, recording=None, **options):
    prompt = {"prompt_audio": recording} if recording else {}
    return {"text": "Good morning.", "max_generate_length": patches} | prompt | options


CASES = {
    "edit": Case("flow", edit("short", 10)),
    "edit_without_speaker": Case("flow", edit("short", 9, use_xvector="off", guidance_scale=2.0)),
    "edit_emotion_in_chinese": Case("flow", edit("short", 9, '你好，<emo type="sad" level="3">世界</emo>。')),
    "edit_with_transcripts": Case(
        "flow", edit("short", 9, source_text="[EN]hi", target_text="[EN]ho", speaker_scale=0.5)
    ),
    "edit_three_operations": Case("flow", edit("short", 9, '<ins>Oh</ins> a <del>b</del> c <sub targ="e">d</sub>')),
    "edit_stereo": Case("flow", edit("stereo", 10)),
    "edit_telephone": Case("flow", edit("telephone", 10)),
    "edit_over_ten_seconds": Case("flow", edit("long", 72)),
    "speak": Case("flow", speak(3, language="english")),
    "speak_in_a_voice": Case("flow", speak(3, "stereo", language="auto_detect", text="今天天气很好。")),
    "speak_after_a_prompt": Case("flow", speak(24, "medium", prompt_text="Hello world.", language="en"), trace=True),
    "midpoint": Case("flow", speak(3, ode_method="midpoint", num_steps=3)),
    "rk4": Case("flow", speak(6, "short", prompt_text="Hi.", ode_method="rk4", num_steps=2)),
    "unguided": Case("flow", speak(3, guidance_scale=0.0, num_steps=2)),
    "stops_at_once": Case("stops", edit("short", 60)),
    "stops_edit": Case("stops_late", edit("short", 100)),
    "stops_speech": Case("stops_late", speak(100)),
    "stops_after_a_prompt": Case("stops", speak(60, "short", prompt_text="Hi.")),
    "meanflow": Case("meanflow", speak(6, "short", prompt_text="Hi.", num_steps=4), trace=True),
    "scm": Case("scm", speak(3, "short")),
    "one_step": Case("one_step", speak(3)),
    "deep_vae": Case("deep_vae", edit("short", 9), trace=True),
    "other": Case("other", edit("short", 9), trace=True),
}
CHECKPOINTS = list(dict.fromkeys(case.checkpoint for case in CASES.values()))

# Longest first, as the reference orders a batch. Each has its time, and what dropout leaves of its conditions.
TRAINING_ROWS = [
    {"fid": name, "audio": f"{name}.wav", "text": text, "time": time, "conditioned": conditioned, "voiced": voiced}
    for name, text, time, conditioned, voiced in [
        ("medium", "Good morning, brave small world.", 0.3, True, True),
        ("stereo", "你好，世界。", 0.8, False, True),
        ("telephone", "hello", 0.05, True, False),
    ]
]


def write_checkpoint(name, path):
    bias = STOP_BIASES.get(name, NEVER_STOP)
    return write_random_checkpoint(path, SIZES[name], seed=SEEDS[name], stop_bias=bias, words=WORDS)


def write_recordings(directory):
    for seed, (name, (seconds, rate, channels)) in enumerate(RECORDINGS.items()):
        samples = np.stack(
            [synthesize_test_audio(seconds, rate, 10 * seed + channel) for channel in range(channels)], axis=1
        )
        # Near-silence at one edge, for the trimming to find.
        soundfile.write(
            directory / f"{name}.wav", np.concatenate([samples[: rate // 3] * 1e-3, samples]), rate, "FLOAT"
        )
    return directory


def random_instructions(count, seed):
    """Well-formed instructions that press on the rules for spacing."""
    rng = random.Random(seed)
    atoms = [
        "a",
        "cat",
        "s",
        "re",
        "US",
        "7",
        " ",
        " ",
        "  ",
        "\n",
        "-",
        "'",
        "’",
        ",",
        ".",
        "。",
        "你",
        "好",
        "é",
        "&amp;",
        "&#x27;",
    ]
    spans = [
        "ins",
        "ins",
        "del",
        "del",
        "sub",
        "sub",
        'emo type="sad" level="1"',
        "rate, factor=1.2",
        "enhance",
        'bg desc="x"',
    ]

    def text():
        return "".join(rng.choices(atoms, k=rng.randint(0, 3)))

    def markup(depth):
        parts = []
        for _ in range(rng.randint(1, 5 - depth)):
            tag, roll = rng.choice(spans), rng.random()
            if roll < 0.5 or depth == 2:
                parts.append(text())
            elif roll < 0.56:
                parts.append(rng.choice(['<pause act="ins" level="2"/>', "<spk_transfer/>"]))
            else:
                opening = f'sub targ="{text()}"' if tag == "sub" else tag
                inside = text() if rng.random() < 0.7 else markup(depth + 1)
                parts.append(f"<{opening}>{inside}</{tag.split()[0].rstrip(',')}>")
        return "".join(parts)

    return [instruction for _ in range(count) if (instruction := markup(0)).strip()]
