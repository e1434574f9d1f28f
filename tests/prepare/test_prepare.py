import base64
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from dotsjax.audio.noise import loop_noise, with_noise
from dotsjax.audio.output import encode_audio, write_audio
from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.pairs.job import PairJob
from dotsjax.prepare import encoder_pool, shard_writer
from dotsjax.prepare.config import PrepareConfig
from dotsjax.prepare.job import PrepareJob
from dotsjax.prepare.noise_files import list_noise_files
from tests import tones
from tests.support import invert_bytes, snapshot_files, write_manifest

PAIR = {"source_audio": "0.wav", "target_audio": "1.wav", "instruction": "a <del>b</del>"}


@pytest.fixture(autouse=True)
def share_encoders(monkeypatch, encoders={}, load_encoder=encoder_pool.load_encoder):  # noqa: B006
    def get_encoder(checkpoint, *arguments):
        if (key := checkpoint.get_model_digest()) not in encoders:
            encoders[key] = load_encoder(checkpoint, *arguments)
        return encoders[key]

    monkeypatch.setattr(encoder_pool, "load_encoder", get_encoder)


@pytest.fixture
def directory(tmp_path):
    for index in range(4):
        soundfile.write(tmp_path / f"{index}.wav", synthesize_test_audio(0.5 + 0.3 * index, 16_000, index), 16_000)
    return tmp_path


@pytest.fixture
def run(command, synthetic, directory):
    def run(*arguments, output="out"):
        return command("prepare", *arguments, "--output-dir", directory / output, "--model", synthetic / "model")

    return run


def read_examples(directory):
    return [row for path in sorted(directory.glob("shards/*.parquet")) for row in pq.read_table(path).to_pylist()]


def make_utterances(count):
    return [{"fid": index, "audio": f"{index % 4}.wav", "text": f"word {index}"} for index in range(count)]


def test_a_reverse_is_added_only_where_it_is_missing_and_can_be_derived(run, directory):
    rows = [
        PAIR,
        {"source_audio": "1.wav", "target_audio": "2.wav", "instruction": "<rate, factor=0.8>a</rate>"},
        {"source_audio": "./2.wav", "target_audio": "1.wav", "instruction": "<rate, factor=1.25>a</rate>"},
        {"source_audio": "2.wav", "target_audio": "3.wav", "instruction": '<emo type="sad">a</emo>'},
    ]
    assert run(write_manifest(directory / "pairs.jsonl", rows))[0] == 0
    forward, backward, *others = read_examples(directory / "out")
    assert [row["family"] for row in others] == ["prosody", "prosody", "emotion"]
    assert (backward["instruction"], backward["source_text"], backward["target_text"]) == ("a<ins>b</ins>", "a", "a b")
    assert (backward["source_records"], backward["target_patches"]) == ([1], forward["source_patches"])
    assert max(row["target_records"][0] for row in others) == 3  # four recordings, each stored once


def pipeline_row(index, instruction, wer):
    flac = functools.partial(encode_audio, sample_rate=24_000, container="FLAC", subtype="PCM_16")
    audios = {
        side: base64.b64encode(flac(synthesize_test_audio(0.6, 24_000, index + len(side)))).decode()
        for side in ("src", "tgt")
    }
    scores = {"src": {"wer": {"error_rate": 0}}, "tgt": {"wer": {"error_rate": wer}, "utmos": {"score": 3.5}}}
    fields = {
        "audios": audios,
        "instructions": {"st": instruction, "nl": ["prose"]},
        "eval_results": {} if wer is None else scores,
        "pair_metadata": {"sample_id": "one sample", "language": None},
        "segments": [{}, {}],
    }
    return {"audio_id": f"s--{index}"} | {name: json.dumps(value) for name, value in fields.items()}


def test_the_authors_parquet_with_filters_on_its_scores(run, directory):
    instructions = {
        "text": "don&#x27;t <ins>go</ins>",
        "emotion": '<emo type="happy" level="inc">a</emo> <emo type="none">b</emo>',
        "prosody": "<pitch, semitones=-3>a</pitch> <rate, factor=2.00>b</rate>",
        "pause": 'a<pause act="red" level="3"/> b',
    }
    for family, instruction in instructions.items():
        rows = [pipeline_row(n, instruction, wer) for n, wer in enumerate([0.0, 0.3, None, 0.04, 0.0])]
        rows[4]["audios"] = "{"
        (worker := directory / "run" / family / "worker_0").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(rows), worker / "part-000001.parquet", row_group_size=2)
    (directory / "run" / "cut.parquet").write_bytes(b"PAR1 cut off")

    assert "did you mean 'utmos'" in run(directory / "run", "--at-least", "utmoss=3")[1]
    status, said = run(directory / "run", "--at-most", "wer=0.05", "--at-least", "utmos=3", "--shard-rows", 3)
    assert (status, "5 bad_row, 4 filtered" in said) == (0, True)
    actual = read_examples(directory / "out")
    expected = [(family, instructions[family], f"s--{n}") for family in sorted(instructions) for n in (0, 2, 3)]
    assert [(row["family"], row["instruction"], row["id"]) for row in actual] == expected
    assert len({row["split"] for row in actual}) == 1


def test_bad_rows_are_skipped_and_counted_by_cause(run, directory):
    soundfile.write(directory / "long.wav", np.ones(61 * 100) / 2, 100)
    (directory / "corrupt.wav").write_text("not audio")
    bad = [{"audio": "long.wav", "text": "a"}, {"audio": "corrupt.wav", "text": "a"}, PAIR | {"instruction": "<del>"}]
    status, said = run(write_manifest(directory / "rows.jsonl", [*make_utterances(4), *bad, {"audio": "0.wav"}]))
    assert (status, "1 over_long, 1 bad_audio, 2 bad_row" in said) == (0, True)
    last = json.loads((directory / "out/skipped.jsonl").read_text().splitlines()[-1])
    assert (last["row"][-6:], "'text'" in last["message"]) == ("line 8", True)


def test_an_empty_or_mostly_bad_source_is_an_error_that_can_be_corrected(run, directory):
    (directory / "empty.csv").write_text("audio,text\n")
    assert "has no rows" in run(directory / "empty.csv")[1]
    manifest = write_manifest(
        directory / "rows.jsonl", [row | {"audio": f"later/{row['audio']}"} for row in make_utterances(3)]
    )
    status, said = run(manifest)
    assert (status, "3 of the 3 rows" in said, (directory / "out/prepared.json").exists()) == (2, True, False)
    (directory / "later").symlink_to(directory)
    assert run(manifest)[0] == 0
    assert len(read_examples(directory / "out")) == 3
    assert "choose another output directory" in run(manifest, "--seed", 1)[1]


def test_a_spreadsheet_and_the_references_paths_give_the_clean_result(run, directory, monkeypatch):
    assert run(write_manifest(directory / "rows.jsonl", make_utterances(2)))[0] == 0
    (directory / "lists").mkdir()
    (directory / "lists/rows.csv").write_bytes(
        b"\xef\xbb\xbfCorpus\r\nFID;Audio;Text\r\n0;0.wav;word 0\r\n;;\r\n1;1.wav;word 1"
    )
    monkeypatch.chdir(directory)
    assert run("lists/rows.csv", output="again")[0] == 0
    assert read_examples(directory / "again") == read_examples(directory / "out")


def test_hosts_share_the_work_and_a_rerun_redoes_only_what_is_missing(directory, synthetic):
    manifest, checkpoint = (
        write_manifest(directory / "rows.jsonl", make_utterances(10)),
        open_checkpoint(synthetic / "model"),
    )

    def run_host(output, **host_options):
        job = PrepareJob([manifest], directory / output, PrepareConfig(shard_rows=3), **host_options)
        stats = job.run(checkpoint)
        return job.summary if stats.is_merged else None, stats

    expected_summary, stats = run_host("alone")
    assert run_host("shared", host_index=1, host_count=2)[0] is None
    assert run_host("shared", host_index=0, host_count=2)[0] == expected_summary
    for name in ("prepared.json", "shards/000001.json"):
        (directory / "shared" / name).unlink()
    summary, rerun_stats = run_host("shared")
    assert summary == expected_summary
    assert 0 < rerun_stats.audio_seconds < stats.audio_seconds / 2
    for path in (directory / "alone/shards").iterdir():
        assert path.read_bytes() == (directory / "shared/shards" / path.name).read_bytes()


def test_a_full_disk_leaves_no_shard_that_counts(run, directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    manifest = write_manifest(directory / "rows.jsonl", make_utterances(2))
    with monkeypatch.context() as patch:
        patch.setattr(shard_writer, "write_atomically", raise_disk_full)
        assert "No space left" in run(manifest)[1]
    assert not list((directory / "out").glob("shards/*.json"))
    assert run(manifest)[0] == 0


def test_noise_is_stored_for_pairs_alone_and_shared_by_both_directions(run, directory):
    (directory / "noise").mkdir()
    shutil.copy(directory / "3.wav", directory / "noise")
    undo = {"source_audio": "1.wav", "target_audio": "0.wav", "instruction": "a <ins>b</ins>"}
    manifest = write_manifest(directory / "rows.jsonl", [PAIR, undo, *make_utterances(1)])
    assert run(manifest, "--noise", directory / "noise", "--noise-variants", 3)[0] == 0
    forward, backward, utterance = read_examples(directory / "out")
    assert len({*forward["source_records"], *forward["target_records"]}) == 8
    assert (forward["source_records"], len(utterance["target_records"])) == (backward["target_records"], 1)
    (directory / "noise/bad.wav").write_text("not audio")
    assert "bad.wav" in run(manifest, "--noise", directory / "noise", output="other")[1]
    assert not (directory / "other").exists()


def test_noise_has_the_asked_level_loops_without_a_click_and_never_clips():
    speech = [synthesize_test_audio(2, 8000), synthesize_test_audio(1.5, 8000, 1)]
    noise = loop_noise(np.float32(np.linspace(0, 1, 2000)), 16_000, 8000, 0.3)
    assert np.abs(np.diff(noise)).max() < 0.02
    added = [mix - clean for mix, clean in zip(with_noise(speech, noise, 15), speech, strict=True)]
    np.testing.assert_allclose(added[0][:12_000], added[1], atol=1e-7)
    assert 10 * np.log10(np.mean(np.concatenate(speech) ** 2) / np.mean(added[0] ** 2)) == pytest.approx(15, abs=0.01)
    assert np.abs(with_noise([20 * speech[0]], noise, 10)[0]).max() == pytest.approx(0.99)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("shards/000001.array_record", Path.unlink),
        ("shards/000001.array_record", invert_bytes),
        ("shards/000001.parquet", invert_bytes),
        ("shards/000001.json", invert_bytes),
        ("prepared.json", invert_bytes),
    ],
)
def test_a_damaged_file_is_rebuilt(run, directory, name, damage):
    arguments = write_manifest(directory / "rows.jsonl", make_utterances(4)), "--shard-rows", 2
    assert run(*arguments)[0] == 0
    expected = snapshot_files(directory / "out")
    damage(directory / "out" / name)
    assert run(*arguments)[0] == 0
    assert snapshot_files(directory / "out") == expected


def test_a_changed_recording_is_encoded_again_and_a_deleted_one_keeps_its_shard(run, directory):
    manifest = write_manifest(directory / "rows.jsonl", make_utterances(2))
    assert run(manifest)[0] == 0
    shutil.copy(directory / "3.wav", directory / "0.wav")
    assert run(manifest)[0] == run(manifest, output="fresh")[0] == 0
    assert read_examples(directory / "out") == read_examples(directory / "fresh")
    (directory / "0.wav").unlink()
    assert run(manifest)[0] == 0
    assert read_examples(directory / "out") == read_examples(directory / "fresh")


def test_a_row_with_an_offset_is_paired_with_its_segment(run, directory):
    clips = [soundfile.read(directory / f"{index}.wav")[0] for index in range(4)]
    soundfile.write(directory / "long.flac", np.concatenate([*clips, np.zeros(70 * 16_000)]), 16_000)
    starts = np.cumsum([0, *map(len, clips)]) / 16_000
    ranges = [
        {"duration": starts[1]},
        {"offset": starts[1], "duration": starts[2] - starts[1]},
        {"start": starts[2], "end": starts[3]},
        {"audio": "3.wav", "start": 100, "end": 101.4},  # metadata of a clip that has been cut
    ]
    rows = [row | {"audio": "long.flac"} | extra for row, extra in zip(make_utterances(4), ranges, strict=True)]
    beyond = {"audio": "0.wav", "text": "a", "offset": 3, "duration": 1}
    assert "1 bad_audio" in run(write_manifest(directory / "segments.jsonl", [*rows, beyond]))[1]
    assert run(write_manifest(directory / "rows.jsonl", make_utterances(4)), output="clips")[0] == 0
    actual, expected = ((directory / name / "shards/000000.array_record").read_bytes() for name in ("out", "clips"))
    assert actual == expected


def test_a_split_column_decides_for_the_row_and_its_group(run, directory):
    columns = [{"split": "Validation", "group": "g"}, {"group": "g"}, {"split": "train"}, {"split": "dev-clean"}]
    rows = [row | extra for row, extra in zip(make_utterances(5), [*columns, {"split": "validated"}], strict=True)]
    for fraction in (0, 1):
        assert (
            "1 bad_row"
            in run(write_manifest(directory / "rows.jsonl", rows), "--held-out", fraction, output=f"{fraction}")[1]
        )
        assert [row["split"] for row in read_examples(directory / f"{fraction}")] == [
            "held_out",
            "held_out",
            "training",
            "held_out",
        ]


@pytest.mark.parametrize("columns", [lambda index: {"group": f"g{index // 2}"}, lambda _: {"speaker": "a"}])
def test_a_recording_and_all_that_is_derived_from_it_have_one_split(run, directory, columns):
    texts = [" ".join(np.roll(tones.WORDS[:8], index)[:5]) for index in range(8)]
    rows = [tones.write_row(directory, f"u{index}", text, **columns(index)) for index, text in enumerate(texts)]
    manifest = write_manifest(directory / "rows.jsonl", rows)
    PairJob(manifest, directory / "pairs", tones.ToneAnalysisModels(), families=["pause", "text"]).run(None, 1)
    pairs = {row["id"]: row for row in map(json.loads, (directory / "pairs/pairs.jsonl").read_text().splitlines())}
    # Into two directories, so that neither run can look at the other's rows.
    assert run(manifest, "--held-out", 0.3, output="speech")[0] == 0
    status, messages = run(directory / "pairs/pairs.jsonl", "--held-out", 0.3)
    splits = {row["id"]: row["split"] for row in read_examples(directory / "speech")}
    assert (status, len(set(splits.values())), "mixed_split" in messages) == (0, 2, "speaker" in rows[0])
    assert len(read_examples(directory / "out")) >= 16
    for example in read_examples(directory / "out"):
        provenance = pairs[example["id"]]["provenance"]
        assert {splits[name] for name in (provenance["id"], *provenance["donors"])} == {example["split"]}


def test_a_pair_without_a_group_follows_the_utterance_that_is_its_recording(run, directory):
    manifest = write_manifest(directory / "rows.jsonl", [make_utterances(1)[0] | {"split": "test"}])
    assert run(manifest, write_manifest(directory / "pairs.jsonl", [PAIR]), "--held-out", 0)[0] == 0
    assert [row["split"] for row in read_examples(directory / "out")] == ["held_out"] * 3


def test_noise_of_every_readable_format_is_used_and_changed_noise_is_refused(run, directory):
    for name in ("a.opus", "b.aif", "c.M4A"):
        write_audio(directory / "noise" / name, synthesize_test_audio(1, 16_000), 16_000)
    (directory / "noise/README.txt").write_text("not audio")
    assert [Path(file).name for file in list_noise_files(directory / "noise")] == ["a.opus", "b.aif", "c.M4A"]
    arguments = write_manifest(directory / "rows.jsonl", [PAIR]), "--noise", directory / "noise", "--noise-variants", 3
    assert run(*arguments)[0] == 0
    assert len(set(read_examples(directory / "out")[0]["source_records"])) == 4
    write_audio(directory / "noise/b.aif", synthesize_test_audio(1, 16_000, seed=1), 16_000)
    assert "made with other 'noise_checksums'" in run(*arguments)[1]
