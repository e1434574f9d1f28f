import collections
import itertools
import json
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotsjax import InputError
from dotsjax.checkpoint.sizes import RELEASED
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.data import records
from dotsjax.data.dataset import SHARDS_PER_GROUP, FamilyDataset, PreparedDataset
from dotsjax.data.features import _build_texts
from dotsjax.data.loader import Loader, LoaderPosition
from dotsjax.data.mixture import PackedLengths
from dotsjax.data.packing import pack
from dotsjax.data.settings import DataSettings
from dotsjax.model.config import ModelConfig
from dotsjax.model.flops import product_weights

FAMILIES = {"tts": 48, "text": 4, "emotion": 4, "prosody": 2, "pause": 1}


@pytest.fixture(scope="module")
def checkpoint(synthetic):
    return open_checkpoint(synthetic / "model")


@pytest.fixture(scope="module")
def make(checkpoint, synthetic):
    def make(directory=synthetic / "prepared", split="training", size=None, **settings):
        settings = DataSettings(**{"row_patches": 48, "max_seconds": 6} | settings)
        return Loader(
            PreparedDataset([directory]), settings, checkpoint.config, checkpoint.tokenizer, 0, split=split, size=size
        )

    return make


@pytest.fixture(scope="module")
def loader(make):
    return make()


def drawn(loader, windows=4):
    return [example for number in range(windows) for row in loader.window(number) for example in row.examples]


def test_the_mixture_and_its_augmentation_are_the_papers(loader):
    examples = drawn(loader)
    assert sorted(example.example_index for example in examples) == list(range(8192))
    counts = collections.Counter(example.entries[0].family for example in examples)
    assert {family: round(59 * count / 8192) for family, count in counts.items()} == FAMILIES
    edits = [example for example in examples if example.entries[0].family != "tts"]
    parts = collections.Counter(len(example.entries) for example in edits)
    assert (parts[2] + parts[3]) / len(edits) == pytest.approx(0.6, abs=0.04)
    assert parts.keys() == {1, 2, 3}
    assert (
        max(max(e.size.target_patch_count, e.size.input_patch_count - e.size.target_patch_count) for e in edits) * 0.16
        <= 6
    )
    assert all(entry.family != "tts" for example in edits for entry in example.entries)
    assert {example.noise for example in edits} == {"clean", "enhance", "background"}
    assert {(len(e.entries), e.noise) for e in examples if e.entries[0].family == "tts"} == {(1, "clean")}


def test_time_power_bends_the_same_draws(make, loader):
    plain, bent = (own.read_row(loader.window(0)[0]).rows.times for own in (loader, make(time_power=2)))
    assert plain.any()
    np.testing.assert_allclose(bent, plain**2, rtol=1e-6)


def test_an_epoch_holds_each_example_once_and_no_held_out_one(synthetic, checkpoint, make, loader):
    stream = FamilyDataset(PreparedDataset([synthetic / "prepared"]), "training", "tts", checkpoint.tokenizer, 0)
    first, second = ([stream[e * stream.examples + i].get_field("id") for i in range(stream.examples)] for e in (0, 1))
    assert first != second
    assert sorted(first) == sorted(set(second))
    held_out = [example.entries[0].get_field("id") for example in drawn(make(split="held_out", size=loader.size), 1)]
    assert len(first) + sum(name.startswith("utterance") for name in held_out) == 40
    assert not set(first) & set(held_out)


def test_noise_reaches_the_sides_it_should_and_changes_with_the_epoch(loader):
    example = next(e for e in drawn(loader, 1) if e.entries[0].variants and len(e.entries) == 1)
    entry = example.entries[0]

    def sides(noise, epoch=0):
        changed = example._replace(noise=noise, entries=[entry._replace(epoch=epoch)])
        assert _build_texts(changed).instruction.startswith("<enhance>") == (noise == "enhance")
        return [side.tobytes() for side in np.split(loader._read(changed).patches, [entry.source_patches])]

    clean, enhance, background = map(sides, ("clean", "enhance", "background"))
    assert enhance == [background[0], clean[1]]
    assert len({*clean, *background, *sides("background", epoch=1)}) == 6


def test_dropout_and_the_speaker_of_joined_edits(loader, monkeypatch):
    read, examples = loader._read, drawn(loader, 1)[:1200]
    voiced = type(read)(**vars(read) | {"config": read.config.model_copy(update={"speaker_encoder": True})})
    stored = PreparedDataset.read_recording
    monkeypatch.setattr(PreparedDataset, "read_recording", lambda *given: stored(*given)._replace(speaker=np.ones(512)))
    samples = [voiced(example) for example in examples]
    assert all(np.less_equal(sample.size, e.size).all() for sample, e in zip(samples, examples, strict=True))
    assert all(s.speaker is None for s, e in zip(samples, examples, strict=True) if len(e.entries) > 1)
    kept = np.array(
        [(s.speaker is not None, s.conditioned) for s, e in zip(samples, examples, strict=True) if not e.entries[1:]]
    )
    assert [*kept.mean(axis=0), kept.all(axis=1).mean()] == pytest.approx([0.8, 0.8, 0.64], abs=0.04)


def test_hosts_read_only_their_rows_and_any_position_continues_the_order(make, loader, monkeypatch):
    near_the_end = LoaderPosition(0, len(loader.window(0)) - 6)
    (first, position), (second, _) = itertools.islice(loader.batches(near_the_end, 8, range(8)), 2)
    assert position == LoaderPosition(1, 2)
    other, read, read_row = make(), [], Loader.read_row
    monkeypatch.setattr(Loader, "read_row", lambda self, row: read.append(row) or read_row(self, row))
    share, _ = next(other.batches(position, 4, [1, 3], threads=0))
    np.testing.assert_equal(share.rows, tuple(x[[1, 3]] for x in second.rows))
    assert len(read) == 2
    assert first.checksums.tolist() != second.checksums.tolist()


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_corrupt_and_over_long_records_are_counted_and_stall_nothing(make, synthetic, tmp_path):
    directory = shutil.copytree(synthetic / "prepared", tmp_path / "data")

    def example_status_counts(**settings):
        loader = make(directory, **settings)
        return sum(loader.read_row(row).example_status_counts.sum(axis=0) for row in loader.window(0)[:200]).tolist()

    assert example_status_counts()[1:] == [0, 0]
    assert example_status_counts(max_seconds=1.5)[2] > 0
    content = bytearray((file := directory / "shards/000000.array_record").read_bytes())
    content[1000] ^= 1
    file.write_bytes(content)
    with pytest.warns(UserWarning, match="000000.array_record is damaged"):
        used, one_record, _ = example_status_counts()
    assert 0 < one_record < used / 10
    (directory / "shards/000002.parquet").write_bytes(b"damaged")
    assert example_status_counts()[1] > one_record
    with pytest.raises(InputError, match=r"mostly bad.*over-long"):
        make(directory, max_seconds=0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": {"pauses": 1}}, "did you mean 'pause'"),
        ({"weights": dict.fromkeys(FAMILIES, 0)}, "every family"),
        ({"row_patches": 8}, "cannot hold an example"),
    ],
)
def test_impossible_settings(make, settings, message):
    with pytest.raises(InputError, match=message):
        make(**settings)


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 30), st.integers(1, 40), st.integers(0, 9)), max_size=60))
def test_packing_places_every_example_once_and_overfills_no_row(lengths):
    sizes = np.array([(t + s + text, t + s, t, labels, 1) for t, s, text, labels in lengths]).reshape(-1, 5)
    rows = pack(sizes, row := PackedLengths(100, 60, 40, 12, 4), np.array([1.3, 0.6, 2.3, 0, 0]))
    assert sorted(itertools.chain(*rows)) == list(range(len(sizes)))
    assert all((sizes[members].sum(axis=0) <= row).all() for members in rows)


def test_a_hundred_million_lengths_start_at_once_and_pad_under_five_percent(checkpoint, tmp_path, monkeypatch):
    families = list(itertools.islice(itertools.cycle(FAMILIES), 100_000))
    summary = {
        "format_version": 1,
        "tokenizer": checkpoint.tokenizer.digest,
        "examples": {f"training/{family}": 20_000_000 for family in FAMILIES},
        "longest": 250,
        "digest": "",
        "shards": [{f"training/{family}": 1000} for family in families],
    }
    (tmp_path / records.SUMMARY).write_text(json.dumps(summary))
    opened = []

    def read_index(path):
        opened.append(number := int(path.stem))
        rng, is_edit = np.random.default_rng(number), families[number] != "tts"
        targets = rng.integers(13, 251, 1000)  # 2 to 40 s
        columns = {
            "family": [families[number]] * 1000,
            "split": ["training"] * 1000,
            "source_patches": (is_edit * targets * rng.uniform(0.85, 1.15, 1000)).clip(0, 250).astype(int),
            "target_patches": targets,
            "text_tokens": (targets * rng.uniform(0.35, 0.75, 1000) * (1 + 2 * is_edit) + 40).astype(int),
            "target_records": [[0]] * 1000,
        }
        return pa.table(columns)

    monkeypatch.setattr(records, "read_index", read_index)
    config = ModelConfig.model_validate(RELEASED)
    tracemalloc.start()
    loader = Loader(PreparedDataset([tmp_path]), DataSettings(), config, checkpoint.tokenizer, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(opened), peak < 100e6) == (len(FAMILIES) * SHARDS_PER_GROUP, True)
    rows = [row for number in (0, 1, 40_000) for row in loader.window(number)]  # the last is in a later epoch
    assert len(opened) <= 3 * len(FAMILIES) * SHARDS_PER_GROUP
    costs, used = np.array(product_weights(config)), np.sum([e.size[:3] for row in rows for e in row.examples], axis=0)
    assert 1 - costs @ used / (len(rows) * costs @ loader.size[:3]) < 0.05
    assert not any(row.example_status_counts.any() for row in rows)
