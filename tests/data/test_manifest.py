import gzip
import json
import tracemalloc

import pytest

from nemo_ext.errors import InputError
from nemo_ext.formats.manifest import MAX_ENTRY_CHARACTERS, Utterance, read_manifest, sample_of, write_manifest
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
    script = (
        "import sys; from nemo_ext.formats.manifest import *; write_manifest(sys.argv[2], read_manifest(sys.argv[1]))"
    )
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
        ('"text"', "expected a JSON object"),
        (bad(text="café").encode("latin-1"), "not UTF-8"),
        (bad(duration=...), "duration is missing"),
        (bad(duration="1,5"), "duration is '1,5'"),
        (bad(duration=-1), "duration is -1"),
        (bad(duration=0), "duration is 0"),
        (bad(duration=True), "duration is True"),
        (bad(duration=float("nan")), "duration is nan"),
        (bad(offset="soon"), "offset is 'soon'"),
        (bad(text=...), "text is missing"),
        (bad(text=7), "text is missing or is not a string"),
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


def test_json_lines_stream_in_bounded_memory(folder):
    (folder / "m.json").write_text(lines([ROWS[1] | {"text": "x" * 20_000}] * 2000))
    tracemalloc.start()
    try:
        assert len(sample_of(read_manifest(folder / "m.json"), 5)) == 5
        assert tracemalloc.get_traced_memory()[1] < 15e6
    finally:
        tracemalloc.stop()


def test_a_bad_item_of_an_array_is_named_by_its_line(folder):
    with pytest.raises(InputError, match=r"m\.json, line 9: duration is -1"):
        read(folder, "\n" + json.dumps([ROWS[0], ROWS[1] | {"duration": -1}], indent=2))


def test_a_failed_write_leaves_the_old_file(folder):
    (folder / "m.json").write_text(lines() + "{", encoding="utf-8")
    (folder / "old.json").write_text("precious")
    with pytest.raises(InputError):
        write_manifest(folder / "old.json", read_manifest(folder / "m.json"))
    assert sorted(path.name for path in folder.iterdir()) == ["clips", "m.json", "old.json"]
    assert (folder / "old.json").read_text() == "precious"
