import hashlib
import json

import pytest
import soundfile

from dotsjax.evaluation.job import score_run
from dotsjax.storage.records import get_batch_record_path
from tests import tones
from tests.support import read_results

SHARDS = {
    "pause/default": [("p1", "en", ' red<pause act="ins"/> <pitch semitones="3.0">go</pitch>\n')],
    "text/easy": [("t1", "en", "red<ins>dy</ins>go"), ("t2", "zh", '你<emo type="sad">好</emo>'), ("t3", "en", "<b>")],
}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "audio").mkdir()
    soundfile.write(audio := tmp_path / "audio/a.wav", tones.hum(["red", "go"]), tones.RATE)
    source = {"asset_id": "a", "path": "audio/a.wav", "sha256": hashlib.sha256(audio.read_bytes()).hexdigest()}
    # From an aligner that differs from ours.
    words = [word | {"start": word["start"] - 0.05} for word in tones.timed(["red", "go"])]
    for name, cases in SHARDS.items():
        shared = {"source_audio": source, "annotations": {"source_alignment": {"segments": words}}}
        cases = [{"id": entry, "language": language, "instruction_xml": xml} | shared for entry, language, xml in cases]
        (directory := tmp_path / "data" / name).mkdir(parents=True)
        shard = dict(zip(("category", "shard"), name.split("/"), strict=True)) | {"audio_assets": {}, "cases": cases}
        (directory / "manifest.json").write_text(json.dumps(shard, indent=1))
    return tmp_path


def test_a_run_is_compiled_and_written_as_the_evaluator_expects(command, root):
    (root / "release").mkdir()
    (root / "release/shards.json").write_text('{"version": "v1_0"}')
    run, options = root / "run", ("--max-generate-length", 13, "--use-xvector", "off")
    assert "3 made, 0 kept, 1 failed" in command("batch", root / "data", "--output-dir", run, *options)[1]

    compiled = [[row.get(key) for key in ("instruction", "source_text", "target_text")] for row in read_results(run)]
    assert compiled[0] == ["red<ins>dy</ins>go", "[EN]redgo", "[EN]red dy go"]
    assert compiled[1] == ['你<emo type="sad" level="2">好</emo>', "[ZH]你好", "[ZH]你好"]
    assert compiled[3][0] == 'red<pause act="ins" level="2"/> <pitch, semitones=3.0>go</pitch>'
    actual = json.loads((run / "run.json").read_text())
    assert [actual[key] for key in ("dataset_version", "generation_status")] == ["v1_0", "complete"]
    assert actual["case_ids"] == ["t1", "t2", "t3", "p1"]
    digest = hashlib.sha256((root / "data/text/easy/manifest.json").read_bytes()).hexdigest()
    assert actual["dataset"][0] == {"category": "text", "shard": "easy", "case_count": 3, "manifest_sha256": digest}
    first, _, third, _ = map(json.loads, (run / "generation.jsonl").read_text().splitlines())
    digest = hashlib.sha256((run / "audio/t1.wav").read_bytes()).hexdigest()
    assert first == {"id": "t1", "status": "ok", "audio_path": "audio/t1.wav", "audio_sha256": digest, "error": None}
    assert third | {"error": ""} == dict(
        first, id="t3", status="candidate_error", audio_path=None, audio_sha256=None, error=""
    )

    # An output that equals its source has drifted by nothing, whichever aligner timed the source.
    (run / "audio/p1.wav").write_bytes((root / "audio/a.wav").read_bytes())
    get_batch_record_path(run, "p1").unlink()  # it holds the old checksum
    pause = score_run(run, tones.ToneAnalysisModels())["summary"]["pause"]["system"]
    assert (pause["wdtw_dur"], pause["wdtw_f0"], pause["component_success"]) == (pytest.approx(0, abs=1e-9), 0, 0)


def test_other_audio_and_broken_manifests_are_named(command, root):
    manifest, run = root / "data/pause/default/manifest.json", ("--output-dir", root / "run")
    soundfile.write(root / "audio/a.wav", tones.hum(["go"]), tones.RATE)
    assert "sha256" in command("batch", manifest, *run)[1]
    (root / "audio").rename(root / "elsewhere")
    assert "--audio-root" in command("batch", manifest, *run)[1]
    manifest.write_text('{"cases": [{"id": "a"}]}')
    assert "not a doteBench manifest" in command("batch", manifest, *run)[1]
