"""Workloads and exports in other spellings, at their limits, and with hostile text."""

import json
import sqlite3
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from stored import H100, some_row

from conformance import terminal
from tuned_kernels.tuning import workload_files
from tuned_kernels.tuning.workload import Entry
from tuner.cli.main import main
from tuning_db import exports, json_records, schema, store

FORMATS = Path(__file__).parents[1] / "formats"
LINE = '{"op": "relu", "args": {"input": {"shape": [8, 4], "dtype": "float16"}}}'
ENCODINGS = ["utf-8", "utf-8-sig", *(f"utf-{n}{e}" for n in (16, 32) for e in ("", "-le", "-be"))]
LAYOUTS = {
    "lines": lambda values: "".join(json.dumps(each) + "\n" for each in values),
    "one line": lambda values: "".join(json.dumps(each, ensure_ascii=False) for each in values),
    "pretty": lambda values: "\r\n".join(json.dumps(each, indent=2) for each in values),
    "flush left": lambda values: "\n# {\n".join(json.dumps(each, indent=0) for each in values),
    "array": json.dumps,
    "pretty array": lambda values: json.dumps(values, indent="\t"),
    "array of lines": lambda values: "[\n" + ",\n".join(map(json.dumps, values)) + "\n]",
}
WORKLOAD, EXPORT = (
    list(map(json.loads, (FORMATS / f"{name}-1.jsonl").read_text().splitlines()))
    for name in ("workload", "export")
)
WORDS = "shape dtype strides float complex list slice sparse entries csr int8 inf device any"
words = st.sampled_from(WORDS.split()) | st.text('ab"\\{}[],:#\n\u2028\x1b\ud800', max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("json") / "file"


def read(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return workload_files.read(path, lambda entry: None)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_and_encoding_gives_the_same_calls_and_rows(path, layout):
    for encoding in ENCODINGS:
        entries = read(path, data := layout(WORKLOAD).encode(encoding))
        assert [each.to_json() for each in entries] == WORKLOAD
        assert workload_files.KIND.recognises(data)
        assert not exports.KIND.recognises(data)
        path.write_bytes(data := layout(EXPORT).encode(encoding))
        assert [row.flat() for row in store.read_any(path)] == EXPORT[1:]
        assert not workload_files.KIND.recognises(data)


@given(
    st.lists(st.dictionaries(words, values, max_size=3), max_size=4), st.sampled_from(list(LAYOUTS))
)
def test_any_records_come_back_from_any_layout(records, layout):
    found = list(json_records.records(LAYOUTS[layout](records)))
    assert json.dumps([each.value for each in found]) == json.dumps(records)


@st.composite
def altered(draw, value):
    """The value, with something else in one place within it."""
    if not value or not isinstance(value, dict | list) or draw(st.integers(0, 4)) == 4:
        return draw(values)
    place = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[place] = draw(altered(value[place]))
    return copy


SPARSE = {"sparse": "csr", "shape": [4, 4], "dtype": "float32", "entries": 3}
OTHERS = {"op": "f", "args": {"a": SPARSE, "b": {"complex": [0, 1]}, "c": {"slice": [1, 2, 3]}}}


@given(altered([*WORKLOAD, OTHERS, OTHERS]))
def test_an_altered_workload_is_refused_by_place_or_survives_being_written_again(path, records):
    try:
        entries = read(path, json.dumps(records))
    except ValueError as error:
        assert all(each.startswith(f"{path}, ") for each in str(error).split("\n"))  # noqa: PT017
    else:
        again = read(path, json.dumps([each.to_json() for each in entries]))
        assert again == entries


@given(altered(EXPORT))
def test_an_altered_export_is_refused_or_survives_a_database(path, records):
    path.write_text(json.dumps(records))
    with suppress(schema.DatabaseError):
        rows = exports.read(path)
        with closing(schema.in_memory(rows)) as connection:
            assert exports.dumps(schema.select(connection, path)) == exports.dumps(rows)


@given(st.integers(1, len(LINE) - 1), st.binary(max_size=3))
def test_a_cut_line_is_named_and_the_next_bad_line_is_too(path, cut, junk):
    lines = [
        LINE.encode(),
        LINE[:cut].encode() + junk.translate(None, b"}\r\n"),
        *[LINE.encode()] * 2,
    ]
    with pytest.raises(ValueError, match=r"^\S+, line 2: it is not JSON.*\n\S+, line 5: .*$"):
        read(path, b"\n".join([*lines, b"{}"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(WORKLOAD, indent=1).replace("},\n {", "}\n {"), "line 1: it is not JSON"),
        (json.dumps(WORKLOAD[0], indent=1).replace('"op"', "op"), "quotes at line 2, column 2"),
        ("op,shape\n" + "relu,8\n" * 50, "line 1: it is not JSON"),
        ('{"opp": 1}\n' * 50, r"line 1: .* \(also line 2, line 3, line 4 and 46 more\)"),
        (json.dumps([json.loads(LINE), 1]), "item 2: a call must be an object"),
        (LINE.replace("[8, 4]", str([2**40] * 50_000)), "too many elements"),
        (json.dumps({"op": "f", "args": {"x": {"complex": [10**400, 0]}}}), "two numbers"),
    ],
    ids=range(7),
)
def test_a_cause_is_named_once_and_briefly(path, text, message):
    with pytest.raises(ValueError, match=message) as refusal:
        read(path, text)
    assert "\n" not in str(refusal.value)
    assert len(str(refusal.value)) < 800


def test_reading_stops_after_many_bad_lines(path):
    with pytest.raises(ValueError, match=r"and 90 more lines\nReading stopped at line 100\."):
        read(path, "".join(f'{{"field{number}": 1}}\n' for number in range(1000)))


@pytest.mark.parametrize(
    ("limit", "value", "within", "past"),
    [
        ("MAX_BYTES", len(LINE), LINE, LINE + " "),
        ("MAX_LINE_LENGTH", len(LINE), f"{LINE}\r\n{LINE}", LINE + " "),
        ("MAX_LINES", 3, f"{LINE}\n\n\n", f"{LINE}\n\n\n\n"),
        ("MAX_RECORDS", 2, f"{LINE}\n" * 2, f"{LINE}\n" * 3),
        ("MAX_RECORDS", 2, f"[{LINE},{LINE}]", f"[{LINE},{LINE},{LINE}]"),
    ],
    ids=range(5),
)
def test_a_file_past_a_limit_is_refused_by_its_name(path, monkeypatch, limit, value, within, past):
    monkeypatch.setattr(json_records, limit, value)
    assert read(path, within)
    with pytest.raises(ValueError, match=f"the limit of {value} "):
        read(path, past)


def test_the_deepest_call_passes_through_a_database_and_its_exports(path, database):
    call = {"op": "f", "args": {"x": nested(62), "text": '\\"' + "[" * 100}}
    assert read(path, json.dumps(call)) == read(path, json.dumps([call])) == [Entry.from_json(call)]
    store.save(database, rows := [some_row(call=call)])
    for text in (exports.dumps(store.read(database)), json.dumps([rows[0].flat()])):
        path.write_text(text)
        assert exports.read(path) == rows


@pytest.mark.parametrize("depth", [63, 100_000])
def test_deeper_json_is_refused_by_the_limits_name(path, database, depth):
    call = '{"op": "f", "args": {"x": %s}}' % ("[" * depth + "]" * depth)
    limit = "deeper than the limit of 64 levels"
    with pytest.raises(ValueError, match=f"line 2: .*{limit}"):
        read(path, f"{LINE}\n{call}")
    path.write_text(exports.dumps([some_row(call={"x": 0})]).replace('{"x": 0}', call))
    with pytest.raises(schema.DatabaseError, match=f"line 2: .*{limit}"):
        exports.read(path)
    with pytest.raises(schema.DatabaseError, match=limit):
        store.save(database, [some_row(call={"x": nested(64)})])
    store.save(database, [some_row()])
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE winners SET call = ?", [call])
    with pytest.raises(schema.DatabaseError, match=limit):
        store.read(database)


@pytest.mark.parametrize(
    "time",
    [
        "2026-01-01T00:00:00.000+00:00",
        "2026-01-01T00:00:00Z",
        "2026-01-01 05:30:00.000123+05:30",
        "20251231t1900-0500",
    ],
)
def test_an_exports_times_may_be_in_any_zone(path, time):
    path.write_text(exports.dumps([some_row(tuned_at=time)]))
    assert exports.read(path) == [some_row()]


@pytest.mark.parametrize("time", ["2026-01-01T00:00:00", "1/2/2026", "0001-01-01T00:00+01:00"])
def test_a_time_that_names_no_instant_is_refused(path, time):
    path.write_text(exports.dumps([some_row(tuned_at=time)]))
    with pytest.raises(schema.DatabaseError, match=r"line 2: .* ISO 8601 time with its zone"):
        exports.read(path)


HOSTILE, SHOWN = "a\x1b]0;b\x07\x9b\r\u202eµ", r"a\x1b]0;b\x07\x9b\r\u202eµ"


@pytest.mark.filterwarnings("error")
def test_every_command_shows_control_characters_as_text(tmp_path):
    def run(*arguments):
        output = CliRunner().invoke(main, list(map(str, arguments)), color=True).output
        assert output.replace("\n", "").isprintable()
        return output

    texts = {"variant": HOSTILE, "config": {HOSTILE: HOSTILE}, "toolchain": HOSTILE}
    row = some_row(gpu=replace(H100, name=HOSTILE), call={"op": HOSTILE, "args": {}}, **texts)
    database, export, page = (tmp_path / f"{HOSTILE}.{each}" for each in ("db", "jsonl", "html"))
    store.save(database, [replace(row, key=replace(row.key, op=HOSTILE))])
    for arguments in (
        ("db", "show"),
        ("db", "export", "-o", export),
        ("db", "merge", export),
        ("db", "merge", page),
        ("db", "prune", "--all", "--dry-run"),
        ("report", "-o", page),
        ("db", "export", "-o", page),
    ):
        assert SHOWN in run(*arguments, "--db", database)
    assert SHOWN in page.read_text()
    assert page.read_text().replace("\n", "").isprintable()


def test_the_console_shows_control_characters_as_text(capsys):
    table = terminal.table(HOSTILE)
    table.add_row(HOSTILE)
    terminal.console().print(HOSTILE, table)
    assert capsys.readouterr().out.count(SHOWN) == 3
