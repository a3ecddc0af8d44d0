import gzip
import json
import tracemalloc

import numpy as np
import pytest
import soundfile
from nemo.collections.asr.data.audio_to_text import expand_sharded_filepaths
from nemo.collections.asr.parts.preprocessing.segment import AudioSegment
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoIterator
from nemo.collections.common.parts.preprocessing.manifest import item_iter

from nemo_ext.cli.audio import load_audio
from nemo_ext.errors import InputError
from nemo_ext.files import expand_paths
from nemo_ext.training.manifests.json_lines import MAX_ENTRY_CHARACTERS
from nemo_ext.training.manifests.manifest import Utterance, read_manifest, sample_of, write_manifest
from tests.support.processes import python

ROWS = [
    {"audio_filepath": "clips/один.wav", "duration": 1.5, "text": "один\u2028二 ثلاثة", "lang": "ru"},
    {"audio_filepath": "clips/b.wav", "duration": 2, "text": "two", "offset": 0.25},
]


def lines(rows=ROWS, end="\n", **options):
    return "".join(json.dumps(row, **{"ensure_ascii": False, **options}) + end for row in rows)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "clips").mkdir()
    for row in ROWS:
        (tmp_path / row["audio_filepath"]).touch()
    return tmp_path


def read(folder, content, **options):
    (folder / "m.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_manifest(folder / "m.json", **options))


def expected(folder):
    return [
        Utterance(folder / "clips/один.wav", 1.5, "один\u2028二 ثلاثة", extra={"lang": "ru"}),
        Utterance(folder / "clips/b.wav", 2.0, "two", 0.25),
    ]


FORMS = {
    "clean": lines(),
    "escaped": lines(ensure_ascii=True),
    "byte-order mark": lines().encode("utf-8-sig"),
    "two files joined": b"".join(lines([row]).encode("utf-8-sig") for row in ROWS),
    "utf-16": lines().encode("utf-16"),
    "crlf": lines(end="\r\n"),
    "cr": lines(end="\r"),
    "blank lines": "\n \n" + lines(end="\n\t\n\n"),
    "no last newline": lines().rstrip(),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "gzip": gzip.compress(lines().encode("utf-8-sig")),
    "quoted numbers": lines([ROWS[0] | {"duration": "1.5"}, ROWS[1] | {"duration": " 2 ", "offset": "0.25"}]),
    "null offset": lines([ROWS[0] | {"offset": None}, ROWS[1]]),
    "backslashes": lines().replace("clips/", "clips\\\\"),
    "audio_filename": lines().replace("audio_filepath", "audio_filename"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file_does(folder, form):
    assert read(folder, FORMS[form]) == expected(folder)


def test_any_script_reads_and_writes_under_an_ascii_locale(folder):
    read(folder, lines())
    script = "import sys; from nemo_ext.training.manifests.manifest import *\n"
    script += "write_manifest(sys.argv[2], read_manifest(sys.argv[1]))"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    python("-c", script, folder / "m.json", folder / "copy.json", env=locale)
    assert list(read_manifest(folder / "copy.json")) == expected(folder)


def bad(**changes):
    return lines([{key: value for key, value in (ROWS[1] | changes).items() if value is not ...}])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"audio_filepath": "clips/b.wav", "duration": 2', "not valid JSON"),
        ("clips/b.wav,2,two", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("\0" * 101, "not valid JSON .Expecting value"),
        ('"text"', "expected a JSON object"),
        (bad(text="café").encode("latin-1"), "not UTF-8"),
        (bad(duration=...), "duration is missing"),
        (bad(duration="1,5"), "duration is '1,5'"),
        (bad(duration=True), "duration is True"),
        (bad(duration=float("inf")), "duration is inf"),
        (bad(offset="soon"), "offset is 'soon'"),
        (bad(offset=False), "offset is False"),
        (bad(text={}), "not a string"),
        (bad(text=7), "text is 7, not a string"),
        (bad(text=["a"]), "not a string"),
        (bad(text=..., text_filepath="gone.txt"), "no text file 'gone.txt'"),
        (bad(duration=None), "cannot read the length"),
        (bad(audio_filepath="a.wav", shard_id=0), "the set is tarred"),
        (bad(audio_filepath=...), "audio_filepath is missing"),
        (bad(audio_filepath="gone.wav"), "no audio file 'gone.wav'"),
        (bad(audio_filepath="a\0" * 300), "no audio file"),
        (bad(text="x" * MAX_ENTRY_CHARACTERS), "longer than 1,000,000 characters"),
        (bad(text="x" * 5 * MAX_ENTRY_CHARACTERS), "longer than 1,000,000 characters"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and value.isprintable() else "",
)
def test_a_bad_entry_is_refused_with_file_line_and_cause(folder, line, cause):
    content = (
        (lines() + "\r\n").encode() + (line if isinstance(line, bytes) else line.encode()) + b"\n" + lines().encode()
    )
    with pytest.raises(InputError, match=f"m.json, line 4: .*{cause}"):
        read(folder, content, need_text=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no entries"),
        ("[]", "has no entries"),
        (json.dumps(ROWS)[:-1], "line 1: not valid JSON"),
        (json.dumps(ROWS) * 2, "line 1: not valid JSON .Extra data"),
        (gzip.compress(lines().encode())[:-5], "cut short"),
    ],
)
def test_a_bad_file_is_refused(folder, content, cause):
    with pytest.raises(InputError, match=f"m.json.*{cause}"):
        read(folder, content)


def test_an_array_past_its_limit_is_not_called_invalid(folder, monkeypatch):
    monkeypatch.setattr("nemo_ext.training.manifests.json_lines._MAX_ARRAY_CHARACTERS", 100)
    with pytest.raises(InputError, match="one array of more than 100 characters"):
        read(folder, json.dumps(ROWS, indent=2))


@pytest.mark.slow
def test_json_lines_stream_in_bounded_memory(folder):
    (folder / "m.json").write_text(lines([ROWS[1] | {"text": "x" * 20_000}] * 2000))
    tracemalloc.start()
    try:
        assert len(sample_of(read_manifest(folder / "m.json"), 5)) == 5
        assert tracemalloc.get_traced_memory()[1] < 15e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("pattern", ["m_{0..999999999}.json", "{0..999}/{0..999}/m_{0..999}.json"])
def test_a_pattern_of_a_billion_files_is_refused(pattern):
    with pytest.raises(InputError, match="more than 1,000,000 files"):
        expand_paths(pattern)


def test_a_bracket_with_no_partner_is_no_pattern():
    assert list(map(str, expand_paths("take (1.json"))) == ["take (1.json"]


def test_a_bad_item_of_an_array_is_named_by_its_place(folder):
    with pytest.raises(InputError, match=r"m\.json, item 2: duration is 'x'"):
        read(folder, "\n" + json.dumps([ROWS[0], ROWS[1] | {"duration": "x"}], indent=2))


def test_a_failed_write_leaves_the_old_file(folder):
    (folder / "m.json").write_text(lines() + "{", encoding="utf-8")
    (folder / "old.json").write_text("precious")
    with pytest.raises(InputError):
        write_manifest(folder / "old.json", read_manifest(folder / "m.json"))
    assert sorted(path.name for path in folder.iterdir()) == ["clips", "m.json", "old.json"]
    assert (folder / "old.json").read_text() == "precious"


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for seed, name in enumerate(("a.wav", "b.wav")):
        soundfile.write(name, np.random.default_rng(seed).uniform(-0.5, 0.5, 8008), 8000)  # 1.001 * 8000 < 8008
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    return tmp_path


ENTRY = {"audio_filepath": "a.wav", "duration": 0.5, "text": "one"}
AS_NEMO_READS = {
    "a file of text": {"text": ..., "text_filepath": "a.txt"},
    "text before a file of it": {"text_filepath": "a.txt"},
    "normalized text": {"text": ..., "normalized_text": "uno"},
    "no text": {"text": ...},
    "tokens": {"text": ..., "token_labels": [1, 2]},
    "null duration": {"duration": None},
    "null duration from an offset": {"duration": None, "offset": 0.3},
    "zero duration": {"duration": 0},
    "negative duration": {"duration": -1},
    "NaN duration": {"duration": float("nan")},
    "negative offset": {"offset": -0.2},
    "home": {"audio_filepath": "~/b.wav"},
    "both names": {"audio_filename": "b.wav"},
    "a file a channel": {"audio_filepath": ["a.wav", "b.wav"]},
    "context": {"audio_filepath": ..., "duration": ..., "context": "b.wav", "context_duration": 0.25},
    "a mark that only lhotse obeys": {"_skipme": True},
}


@pytest.mark.filterwarnings("ignore:.*As in NeMo")
@pytest.mark.parametrize("form", AS_NEMO_READS)
def test_an_entry_has_the_text_and_the_samples_that_nemo_reads(recorded, form):
    entry = {key: value for key, value in (ENTRY | AS_NEMO_READS[form]).items() if value is not ...}
    ours, _ = read(recorded, lines([entry, ENTRY]), need_text=True)
    for manifest in (recorded / "m.json", write_manifest(recorded / "copy.json", [ours])):
        item = next(item_iter(str(manifest)))
        extent = {"offset": item["offset"], "duration": item["duration"]}
        samples = AudioSegment.from_file(item["audio_file"], channel_selector="average", **extent).samples
        assert ours.text == item["text"]
        np.testing.assert_array_equal(load_audio(ours, 8000), samples)
        assert ours.duration == pytest.approx(len(samples) / 8000)


def test_a_copy_means_to_lhotse_what_the_manifest_did(recorded):
    entries = [ENTRY | {"answer": "a", "offset": 0}, ENTRY | {"answer": "b"}, ENTRY | {"_skipme": "noisy"}]
    ours = read(recorded, lines(entries), need_text=True, text_field="answer", skip_marked=True)
    assert [utterance.text for utterance in ours] == ["a", "b"]
    for manifest in (recorded / "m.json", write_manifest(recorded / "copy.json", ours)):
        cuts = LazyNeMoIterator(str(manifest), text_field="answer")
        assert [(cut.duration, cut.supervisions[0].text) for cut in cuts] == [(0.5, "a"), (1.001, "b")]


def test_language_spans_are_kept_and_joined(recorded):
    spans = [{"str": "one ", "lang": "en"}, {"str": "dos", "lang": "es"}]
    (utterance,) = read(recorded, lines([ENTRY | {"text": spans}]), need_text=True)
    assert (utterance.text, utterance.spans) == ("one dos", spans)


def test_what_may_be_a_mistake_is_read_with_a_warning_that_names_its_line(recorded):
    untranscribed = {"audio_filepath": "a.wav", "duration": 1}
    with pytest.warns(match="line 2: text is missing.*2 in all"):
        read(recorded, lines([ENTRY, untranscribed, untranscribed]), need_text=True)
    with pytest.warns(match="line 2: duration is -1"):
        read(recorded, lines([ENTRY, ENTRY | {"duration": -1}]))
    with pytest.raises(InputError, match="line 1: text is missing, here and in every other"):
        read(recorded, lines([untranscribed]), need_text=True)


@pytest.mark.parametrize("pattern", ["m__OP_0..2_CL_.json", "m_{00..11}.json", "m_(0..1).json", "m_[a,b]_<1..2>.json"])
def test_a_pattern_expands_as_in_nemo(pattern):
    assert list(map(str, expand_paths(pattern))) == expand_sharded_filepaths(pattern, "replicate", 1, 0)


@pytest.mark.parametrize(
    ("path", "texts"),
    [
        ("~/m_0.json", "0"),
        ("m_0.json,~/m_1.json", "01"),
        ("~/m_{0..1}.json", "01"),
        ("m_{0,1}.json", "01"),
        ("m_(0).json", "x"),
        ("m_(0).json,m_1.json", "x1"),
    ],
)
def test_a_path_may_name_several_files_and_an_existing_name_is_no_pattern(recorded, path, texts):
    for name, text in {"0": "0", "1": "1", "(0)": "x"}.items():
        (recorded / f"m_{name}.json").write_text(lines([ENTRY | {"text": text}]))
    assert "".join(utterance.text for utterance in read_manifest(path)) == texts
