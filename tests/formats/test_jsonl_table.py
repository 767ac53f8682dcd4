import datetime as dt
import json
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cmr.errors import DataError
from cmr.formats.json import parser
from cmr.formats.json.decoder import Decoder
from cmr.frames.rows import frame_of
from tests.formats.direct import Direct, put

FLOATS = st.floats(allow_nan=False, allow_infinity=False)
FIELDS = {
    "i": st.integers(-(2**65), 2**65),
    "f": FLOATS | st.integers(-(2**53), 2**53),
    '\u00e9"(': st.text(max_size=4),
    "b": st.booleans(),
    "l": st.lists(st.none() | FLOATS, max_size=2),
    "e": st.lists(st.none() | st.just({}), max_size=2),
    "o": st.lists(st.none() | st.fixed_dictionaries({"l": st.lists(st.booleans(), max_size=1)})),
    "s": st.fixed_dictionaries({}, optional={"x": st.integers(0, 9), "y": st.text(max_size=2)}),
}
RECORDS = st.fixed_dictionaries(
    {"n": st.just(1)}, optional={name: st.none() | values for name, values in FIELDS.items()}
)


def lines(*records, **options):
    return put("a.jsonl", "".join(f"{json.dumps(record, **options)}\n" for record in records))


@settings(max_examples=100)
@given(st.lists(RECORDS, min_size=1, max_size=6), st.integers(20, 600), st.booleans())
def test_rows_are_exact_whatever_the_split_size(records, split_bytes, ascii_only):
    frame = Direct(split_bytes).jsonl(lines(*records, ensure_ascii=ascii_only))
    expected = frame_of(records)
    assert (frame.schema, frame.to_dicts()) == (expected.schema, expected.to_dicts())


@settings(max_examples=100)
@given(st.lists(st.sampled_from([*'{}[],: \r1-.e"\\', '"a"', '{"a":', "null", "2}"]), max_size=7))
def test_the_quick_path_admits_no_line_that_the_exact_one_would_not(tokens):
    put("a.jsonl", f'{{"a":1.5}}\n{"".join(tokens)}\n')
    quick, exact = Direct(max_bad_records=9), Direct(max_bad_records=9)
    rows = quick.jsonl("a.jsonl", ["a"], schema={"a": pl.Float64}).rows()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decoder, "frame", lambda *_: None)
        assert rows == exact.jsonl("a.jsonl", ["a"], schema={"a": pl.Float64}).rows()
    assert quick.skipped_lines == exact.skipped_lines


@pytest.mark.parametrize(
    "line", ['{"a":1,}', '{"a":1"b":[]}', '{"b":[1 2]}', '{"b":[1,]}', '{"b":[01]}']
)
def test_broken_punctuation_is_bad_even_in_a_column_that_is_not_read(line):
    direct = Direct(max_bad_records=1)
    assert direct.jsonl(put("a.jsonl", f'{{"a":1,"b":[1]}}\n{line}\n'), ["a"]).rows() == [(1,)]
    assert direct.skipped_lines == [2]


def test_uniform_rows_take_the_quick_path(root, monkeypatch):
    parsed, record_of = [], parser.rows_in
    monkeypatch.setattr(parser, "rows_in", lambda *a: parsed.append(1) or record_of(*a))
    put(f"{root}/k=1/a.jsonl", '{"a": 1, "b": null}\r\n \r\n' * 5000 + '{"c": [1], "a": 0.5}')
    frame = Direct().jsonl(root)
    assert frame.rows() == [(1.0, None, None, 1)] * 5000 + [(0.5, None, [1], 1)]
    assert len(parsed) < 500


@pytest.mark.parametrize("split_bytes", [None, 5])
@pytest.mark.parametrize("values", [[1, "1"], [1, True], [[1], ["a"]], [{"x": 1}, 2]])
def test_values_are_never_coerced(values, split_bytes):
    path = lines(*({"a": value} for value in values))
    with pytest.raises(DataError, match=r"a\.jsonl.*Column 'a' holds both.*pl\.String"):
        Direct(split_bytes).jsonl(path)
    as_text = [v if isinstance(v, str) else json.dumps(v, separators=(",", ":")) for v in values]
    assert Direct(split_bytes).jsonl(path, schema={"a": pl.String})["a"].to_list() == as_text


@pytest.mark.parametrize("split_bytes", [None, 5])
def test_an_integer_that_a_float_would_round_is_a_bad_record(split_bytes):
    with pytest.raises(DataError, match=r"line 1: .* cannot hold 9007199254740993"):
        Direct(split_bytes).jsonl(lines({"a": 2**53 + 1}, {"a": 0.5}))


def test_bad_lines_are_each_named_once():
    deep = '{"a":' * 100 + "1" + "}" * 100
    bad = [b"[1]", b"{", b'{"a":"\xff"}', b'{"a":1e999}', b'{"s":"\\ud800"}', deep.encode()]
    direct = Direct(40, max_bad_records=9)
    frame = direct.jsonl(put("a.jsonl", b"\n".join([b'{"a":1}', *bad, b'{"a":2,"a":3}'])))
    assert frame.rows() == [(1,), (3,)]
    assert direct.skipped_lines == [2, 3, 4, 5, 6, 7]


def test_stated_types():
    schema = {"i": pl.Int8, "d": pl.List(pl.Date), "m": pl.Decimal(30, 20), "absent": pl.Int8}
    good = '{"x": 1, "i": 2.0, "d": ["2024-01-31"], "m": 0.12345678901234567891}'
    bad = ['{"i": 1.9}', '{"i": 300}', '{"i": "1"}', '{"d": ["x"]}']
    direct = Direct(max_bad_records=9)
    frame = direct.jsonl(put("a.jsonl", "\n".join([good, *bad])), schema=schema)
    assert frame.schema == {"x": pl.Int64} | schema
    assert frame.rows() == [(1, 2, [dt.date(2024, 1, 31)], Decimal("0.12345678901234567891"), None)]
    assert direct.skipped_lines == [2, 3, 4, 5]


def test_keys_that_are_data_are_refused():
    path = lines(*({"a": {f"{n}-{k}": 1 for k in range(60)}} for n in range(100)))
    with pytest.raises(DataError, match="limit of 5,000 different fields"):
        Direct().jsonl(path)
    assert Direct().jsonl(path, schema={"a": pl.String}).height == 100


def test_files_without_rows():
    assert Direct().jsonl(put("a.jsonl", "")).shape == (0, 0)
    assert Direct().jsonl(put("a.jsonl", "\n \n")).shape == (0, 0)
    assert Direct().jsonl("a.jsonl", schema={"a": pl.Int8}).schema == {"a": pl.Int8}


@settings(max_examples=100)
@given(st.lists(RECORDS, min_size=1, max_size=6))
def test_the_quick_path_gives_what_the_exact_one_does(records):
    records = [{k: v for k, v in r.items() if k != "i" and k.isalpha()} for r in records]
    expected = frame_of(records)
    texts = [json.dumps(record).encode() for record in records]
    frame = Decoder(expected.schema).frame(texts, set(expected.columns))
    assert (frame.schema, frame.to_dicts()) == (expected.schema, expected.to_dicts())


def test_sparks_words_for_floats():
    path = lines({"a": 1.5, "l": [1, "NaN"]}, {"a": "-Infinity"})
    frame = Direct().jsonl(path, schema={"a": pl.Float32, "l": pl.List(pl.Float64)})
    assert str(frame.rows()) == "[(1.5, [1.0, nan]), (-inf, None)]"


def test_a_complete_schema_needs_no_first_pass(root):
    put(f"{root}/k=1/a.jsonl", '{"b": "2024-01-31", "a": 1}\n{"a": 2, "a": null}\n')
    direct = Direct()
    frame = direct.jsonl(root, schema={"c": pl.Int8, "a": pl.Int8, "b": pl.Date})
    assert not direct.reader.infers_schema
    assert frame.columns == ["b", "a", "k", "c"]
    assert frame.rows() == [(dt.date(2024, 1, 31), 1, 1, None), (None, None, 1, None)]


def test_a_key_that_the_schema_lacks_is_never_dropped():
    usual, rare, schema = '{"a": 1}\n' * 10_000, '{"a": 2, "b": 3}\n', {"a": pl.Int8}
    assert Direct().jsonl(put("a.jsonl", usual + rare), schema=schema)["b"].sum() == 3
    put("a.jsonl", usual + rare + usual)
    with pytest.raises(DataError, match=r"line 10,001 has the key 'b'.* Add it to schema="):
        Direct(max_bad_records=9).jsonl("a.jsonl", schema=schema)
    assert Direct().jsonl("a.jsonl", ["a"], schema=schema)["a"].sum() == 20_002


def test_stated_columns_alone_need_no_first_pass():
    direct = Direct()
    frame = direct.jsonl(
        lines({"a": 1, "b": 1}, {"a": 2.0, "b": "x"}), ["a"], schema={"a": pl.Int8}
    )
    assert (frame.rows(), direct.reader.infers_schema) == ([(1,), (2,)], False)


DIGITS, MONEY = "123456789012.12345678", pl.Decimal(20, 8)


@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [
        (MONEY, "0.00000001", Decimal("1E-8")),
        (pl.Struct({"": MONEY}), f'{{"": {DIGITS}}}', {"": Decimal(DIGITS)}),
        (pl.List(MONEY), f'[{DIGITS}, 2, "3"]', [Decimal(DIGITS), 2, 3]),
        (pl.Map(pl.String, MONEY), f'{{"k": {DIGITS}}}', {"k": Decimal(DIGITS)}),
        (pl.Map(pl.String, pl.String), '{"k": 1, "l": "x"}', {"k": "1", "l": "x"}),
        (pl.List(pl.Map(pl.String, pl.Float64)), '[{"k": 0.5}]', [{"k": 0.5}]),
        (pl.String, f"[{DIGITS}, 1.10, 1e5, NaN]", f"[{DIGITS},1.10,1e5,NaN]"),
    ],
)
def test_a_stated_type_means_the_same_at_every_depth(dtype, text, value):
    frame = Direct().jsonl(put("a.jsonl", f'{{"a": {text}}}'), schema={"a": dtype})
    assert (frame.dtypes, frame.rows()) == ([dtype], [(value,)])


def test_keys_that_differ_only_in_case_between_files_are_named():
    put("in/a.jsonl", '{"id": 1, "e": 1, "E": 2}')
    put("in/b.jsonl", '{"ID": 2, "e": 1, "E": 2}')
    with pytest.raises(DataError, match=r"'ID'.*'id', which differs only in case"):
        Direct().jsonl("in")
    assert Direct().jsonl("in", schema={"id": pl.Int8, "ID": pl.Int8}).width == 4


def test_a_stated_integer_is_not_rounded_by_way_of_a_float():
    texts = ["9007199254740993.0", "1e30", "1.00000000000000000001", "1e-" + "9" * 30, "NaN"]
    path, direct = put("a", "\n".join(f'{{"a": [{t}]}}' for t in texts)), Direct(max_bad_records=9)
    frame = direct.jsonl(path, schema={"a": pl.List(pl.Int128)})
    assert (frame["a"].to_list(), direct.skipped_lines) == ([[2**53 + 1], [10**30]], [3, 4, 5])


def test_a_key_is_never_taken_for_a_pattern():
    rows = [{"^a$": {"^b$": {"x": 1}}}, {"^a$": {"^b$": None}}, {"^a$": None}]
    assert Direct().jsonl(lines(*rows)).to_dicts() == rows


@pytest.mark.parametrize(
    ("dtype", "value"), [(pl.Date, "x"), (pl.Map(pl.Int64, pl.Int64), {"x": 1})]
)
def test_a_value_that_does_not_fit_is_refused_plainly(dtype, value):
    with pytest.raises(DataError, match=r"Column 'a' is .* cannot hold .*x") as refusal:
        Direct().jsonl(lines({"a": value}), schema={"a": dtype})
    assert not refusal.value.__context__.failure.traceback


def test_rows_without_keys_are_not_taken_for_no_rows():
    with pytest.raises(DataError, match=r"has rows but no columns.*schema="):
        Direct().jsonl(lines({}, {}))
    assert Direct().jsonl(lines({}, {}), schema={"a": pl.Int8}).rows() == [(None,), (None,)]


def test_a_key_may_be_the_null_character():
    assert Direct().jsonl(lines({}, {"\0": 1, "a": 2})).rows() == [(None, None), (1, 2)]
