import csv
import gzip

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from dotsjax import InputError
from dotsjax.batch.items import BatchManifest

ALL_ROWS = range(1 << 30)
CLEAN = 'id,text,speaker_scale\n7,"Hello, world",1.5\nb,你好,\n'


def read_items(directory, content, defaults=None):
    path = directory / "manifest.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    manifest = BatchManifest(path, defaults or {})
    manifest.check_rows(directory / "audio")
    return list(manifest.iterate_items(ALL_ROWS))


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n\n" + CLEAN.replace("\n", "\n\n,,\n"),
        f"```csv\n{CLEAN}```\n",
        "My list of things\nsep=,\n" + CLEAN,
        "ID; Text ;Speaker Scale;;\n7;Hello, world;1,5;;\n b ;你好\n",
        'id\ttext\tspeaker-scale\n7\tHello, world\t1.50\n"id"\ttext\tspeaker_scale\nb\t你好\t \n',
        '{"id": 7, "text": "Hello, world", "speaker_scale": 1.5}\n\n{"ID": "b", "text": "你好", "seed": null}',
        '\ufeff{"id": 7.0, "text": "Hello, world", "speaker_scale": "1.5"}\r\n{"id": "b", "text": "你好", "seed": NaN}',
    ],
)
def test_a_manifest_as_people_save_it_equals_the_clean_one(tmp_path, content):
    clean, actual = (
        [(item.id, item.fields, item.request) for item in read_items(tmp_path, c)] for c in (CLEAN, content)
    )
    assert actual == clean
    assert [(name, request.text) for name, _, request in actual] == [("7", "Hello, world"), ("b", "你好")]


@given(st.lists(st.text(' a,;\t"\n你', min_size=1).filter(str.strip), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_a_table(tmp_path_factory, texts, separator):
    assume(not any(separator in text and "\n" in text for text in texts))  # may be refused as ambiguous
    with (path := tmp_path_factory.getbasetemp() / "table.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    assert [item.request.text for item in BatchManifest(path, {}).iterate_items(ALL_ROWS)] == [
        text.strip() for text in texts
    ]


@pytest.mark.parametrize(
    ("content", "line", "error_message"),
    [
        ('\n{"id": "a", "text": "b", "num_step": 4}', 2, "did you mean 'num_steps'"),
        ('{"id": "a", "text": "b"', 1, "not valid JSON"),
        ('{"id": "a", "text": "b", "text": "c"}', 1, "given twice"),
        ('{"id": "a", "text": "b", "ref_audio": "c.wav"}', 1, "did you mean 'prompt_audio'"),
        ('{"id": "a", "source_audio": "x.wav", "instruction": "b", "offset": 3}', 1, "no option 'offset'"),
        ('{"id": "a", "text": "b", "noise": {"flow": []}}', 1, "noise must be a path"),
        ('{"id": [1], "text": "b"}', 1, "id must be text or a number"),
        pytest.param('{"id": "a", "text": "b", "x": ' + "[" * 5000 + "]" * 5000 + "}", 1, "nested", id="deep"),
        ("title\nid,text\n\na,Hello, world", 4, "has no column name"),
        ('id,text\na,"Hi," he said', 2, "bad quoting"),
        ("id,source_audio,instruction\na,x.wav,<del>b", 2, "never closed"),
        ("id,source_audio,instruction\na,x.wav,<del>b</del>", 2, "target transcript is empty"),
        ("id;text;guidance_scale\na;b;1,200", 2, "guidance_scale"),
    ],
)
def test_a_bad_row_has_its_line_and_cause(tmp_path, content, line, error_message):
    (item,) = read_items(tmp_path, content)
    assert (item.line, item.request) == (line, None)
    assert error_message in item.error_message


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\na,x\nb,y\nA,z", "line 4: duplicate id 'A', first on line 2"),
        ("id,text\n../a,x", "would leave the output directory"),
        ("id,text\n/tmp/a,x", "would leave the output directory"),
        ("id,text\n..\\a,x", "would leave the output directory"),
        ("id,text,prompt_audio\na,x,audio/a.wav", "would overwrite the audio that line 2 reads"),
        ('id,text\na,"open\nb,y\n', "line 2: bad quoting"),
        ('id\ttext\na\t"Open\nb\tshut."', "line 2: bad quoting"),
        ('id|text\na|"It was late.\nb|Nobody came.\nc|We left."\nd|The end.', "line 2: bad quoting.*line 4"),
        ('id,text\na,"It was late.\nb,Nobody came.\nc,We left."\nd,The end.', "line 2: bad quoting.*line 4"),
        ('id; text\na; "It was late.\nb; We left."', "line 2: bad quoting.*line 3"),
        ('text\n"It was late.\nWe left."', "line 2: bad quoting.*line 3"),
        ("name,words\na,b", "column 'id'"),
        ("id,text\n", "no rows"),
        ('[{"id": "a"}]', "JSON array"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_manifest_that_cannot_be_run_safely_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_items(tmp_path, content)


def test_flags_are_defaults_for_the_rows_that_can_use_them(tmp_path):
    content = "id,text,prompt_audio,source_audio,instruction,num_steps\na,x\nb,y,own.wav,,,3\nc,,,sub/in.wav,z"
    a, b, c = (
        item.request
        for item in read_items(tmp_path, content, {"prompt_audio": "/v.wav", "prompt_text": "v", "num_steps": "5"})
    )
    assert (a.prompt_audio, a.prompt_text, a.num_steps) == ("/v.wav", "v", 5)
    assert (b.prompt_audio, b.prompt_text, b.num_steps) == (str(tmp_path / "own.wav"), None, 3)
    assert (c.source_audio, c.num_steps) == (str(tmp_path / "sub/in.wav"), 5)
    assert len({a.seed, b.seed, c.seed}) == 3


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    assert read_items(tmp_path, 'id\ttext\na\t"Hi," he said')[0].request.text == '"Hi," he said'


def test_a_quoted_cell_may_hold_several_lines_of_prose(tmp_path):
    text = "Well, it cost 1,000.\nYes, really."
    assert [item.request.text for item in read_items(tmp_path, f'id,text\na,"{text}"\nb,c')] == [text, "c"]


def test_ids_default_to_row_numbers_and_other_columns_are_metadata(tmp_path):
    first, second = read_items(tmp_path, "Text\ntext;speaker;duration\nHi;ann;3\n\nHo;bob")
    assert (first.id, first.request.text, first.metadata) == ("1", "Hi", {"speaker": "ann", "input_duration": "3"})
    assert (second.id, second.line, second.metadata) == ("2", 5, {"speaker": "bob"})


def test_a_gzipped_manifest_is_read_and_a_truncated_one_is_refused(tmp_path):
    (path := tmp_path / "rows.jsonl.gz").write_bytes(content := gzip.compress(b'{"id": "a", "text": "b"}\n'))
    assert [item.request.text for item in BatchManifest(path, {}).iterate_items(ALL_ROWS)] == ["b"]
    path.write_bytes(content[:-9])
    with pytest.raises(InputError, match=r"cannot read .*rows.jsonl.gz: Compressed file ended"):
        BatchManifest(path, {})
