"""CSV as Spark, Hive, Redshift and web servers write it."""

import datetime as dt
import re

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gridbatch_ops as gb
from cmr.errors import DataError, UsageError
from cmr.formats.csv import rows as csv_rows
from tests.formats.direct import Direct, put

TEXTS = {"x": pl.String, "y": pl.String}
DIALECTS = st.fixed_dictionaries(
    {
        "separator": st.sampled_from([",", ", ", "\t"]),
        "quote_char": st.sampled_from(['"', "'", None]),
        "escape_char": st.sampled_from([None, "\\"]),
        "comment_prefix": st.sampled_from([None, "#"]),
        "schema": st.sampled_from([None, TEXTS]),
    }
)


def read(content, split_bytes=None, **options):
    return Direct(split_bytes).csv(put("a.csv", content), **options)


def spelt(value, separator, quote_char, escape_char, **_):
    special = f"[\\\\{quote_char or ''}{separator[0]}\r\n]"
    if escape_char and (not quote_char or len(value) % 2):
        return "a" + re.sub(special, r"\\\g<0>", value), "a" + value
    if quote_char:
        inside = value.replace("\\", "\\\\") if escape_char else value
        inside = inside.replace(quote_char, (escape_char or quote_char) + quote_char)
        return quote_char + inside + quote_char, value
    return ("a" + re.sub(special, "", value),) * 2


@settings(max_examples=50)
@given(
    st.lists(st.tuples(*[st.text("a,\t\"'\\#\n\r ", min_size=1, max_size=5)] * 2), max_size=4),
    DIALECTS,
    st.integers(4, 25),
    st.booleans(),
)
def test_rows_never_depend_on_the_split_size(rows, options, split_bytes, by_polars):
    pairs = [[spelt(value, **options) for value in row] for row in rows]
    lines = [("x", "y"), *([text for text, _ in row] for row in pairs)]
    comment = "#,\"'\\\n" if options["comment_prefix"] else ""
    put("a.csv", "".join(f"{comment}{options['separator'].join(line)}\n" for line in lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_rows, "_WORTH_POLARS_BYTES", 0 if by_polars else 1 << 30)
        frame = Direct(split_bytes, budget_bytes=128 * 7).csv("a.csv", **options)
    assert frame.rows() == [tuple(value for _, value in row) for row in pairs]


@settings(max_examples=50)
@given(
    st.lists(st.sampled_from([*'a,,\t""\'\\#\n\n\r ', "x,y\n", '","', '"\n']), max_size=30),
    DIALECTS,
    st.integers(4, 15),
)
def test_neither_do_the_rows_and_skips_of_a_broken_file(body, options, split_bytes):
    put("a.csv", f"\nx{options['separator']}y\n{''.join(body)}")
    whole, cut = Direct(max_bad_records=99), Direct(split_bytes, 128 * 5, max_bad_records=99)
    expected = whole.csv("a.csv", skip_rows=1, **options | {"schema": None}).rows()
    assert cut.csv("a.csv", skip_rows=1, **options).rows() == expected
    assert cut.skipped == whole.skipped


BACKSLASH, UNQUOTED, HASH = {"escape_char": "\\"}, {"quote_char": None}, {"comment_prefix": "#"}


@pytest.mark.parametrize(
    ("content", "options", "values"),
    [
        ('n,s\n1,"a \\"b\\" c"\n2,C:\\data\n', BACKSLASH, ['a "b" c', "C:\\data"]),
        ('n,s\n1,"5\\""\n2,"a,\\\\"\n', BACKSLASH, ['5"', "a,\\"]),
        ("n|s\n1|a\\|b\n2|c\\\nd\n", BACKSLASH, ["a|b", "c\nd"]),
        ('n\ts\n1\t"Go" on\n2\t""\n', UNQUOTED, ['"Go" on', '""']),
        ('n\ts\n1\t"Rain\n2\t5"\n', UNQUOTED, ['"Rain', '5"']),
        ('n\t"s" t\n1\ta\n2\tb\n', UNQUOTED, ["a", "b"]),
        ("n,s\n1,'a,b'\n2,'it''s'\n", {"quote_char": "'"}, ["a,b", "it's"]),
        ('n,s\n1,"a\n#b"\n# end\n2,#c\n', HASH, ["a\n#b", "#c"]),
        ("# note\n" * 30 + "n\ts\n1\ta\n2\tb\n", HASH, ["a", "b"]),
        ("1\x01a,b\n2\x01\\N\n", {"has_header": False, "null_values": "\\N"}, ["a,b", None]),
    ],
)
def test_the_error_names_the_option_that_reads_it(content, options, values):
    with pytest.raises(DataError, match=rf"a\.csv.*{next(iter(options))}="):
        read(content)
    assert read(content, **options).rows() == list(enumerate(values, 1))


def test_quotes_in_a_tsv_swallow_no_rows_even_where_records_may_be_skipped():
    rows = "1\ta\tb\n" * 5000
    put("a.tsv", f'n\ts\tt\n{rows}2\t"a\tb\n3\tc\td"\n{rows}')
    for schema in (None, {"n": pl.Int8, "s": pl.String, "t": pl.String}):
        with pytest.raises(DataError, match="quote_char=None"):
            Direct(20_000, max_bad_records=9).csv("a.tsv", schema=schema)
    assert read('n\ts\n1\t"a\n2\tb"\n', quote_char='"').rows() == [(1, "a\n2\tb")]
    assert read('n\ts\n1\t"a\tb\nc"\n').rows() == [(1, "a\tb\nc")]


def test_cloudfronts_header(root):
    log = "#Version: 1.0\n#Fields: date cs(Host) sc-bytes\n2024-01-02\ta b\t392\n"
    frame = Direct().csv(put(f"{root}/log", log * 2))
    row = {"date": dt.date(2024, 1, 2), "cs(Host)": "a b", "sc-bytes": 392}
    assert frame.to_dicts() == [row, row]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_repeated_header_is_named(mark):
    part = f"{mark}a,b\n" + "1,2\n" * 5000
    with pytest.raises(DataError, match="line 5,002: The header is repeated"):
        read(part * 2)
    assert Direct(max_bad_records=1).csv("a.csv").rows() == [(1, 2)] * 10_000
    assert read("word\nword\n").rows() == [("word",)]


def test_a_space_after_every_separator():
    content = 'n, s\n1, Leeds\n2, "a, b"\n3,\n4,"c"\n'
    assert read(content).rows() == [(1, "Leeds"), (2, "a, b"), (3, None), (4, "c")]
    assert read("n, s\n1, a\n", separator=",").rows() == [(1, " a")]
    assert read("n,s\n1, a\n").rows() == [(1, " a")]


def test_whole_numbers_are_grouped_by_spaces_where_decimals_are():
    content = "n;price;phone\n3;1 249,50;123 456 789\n1 500;310,00;234 567 890\n"
    assert read(content).row(1) == (1500, 310.0, "234 567 890")
    assert read(content, columns=["n"]).rows() == [(3,), (1500,)]
    assert read("n,m\n1 500,3\n").rows() == [("1 500", 3)]


@pytest.mark.parametrize("schema", [None, {"id": pl.Int8, "v": pl.Int8}])
def test_columns_that_differ_only_in_case_are_named(schema):
    paths = [put(f"{n}.csv", f"{name},v\n1,2\n") for n, name in enumerate(["id", "ID", "id"])]
    with pytest.raises(DataError, match=r"1\.csv has the column 'ID', and .*0\.csv has 'id'"):
        Direct().csv(paths, schema=schema)
    assert Direct().csv(paths, ["v"], schema=schema).height == 3
    assert read("id,ID\n1,2\n").columns == ["id", "ID"]


def test_an_append_parses_by_the_tables_types():
    table = gb.create_table("t", {"zip": pl.String, "n": pl.Int32, "day": pl.Date})
    table.append(gb.read_csv(put("a.csv", "n,zip,day\n007,1.50,31/01/2024\n")))
    assert table.preview().rows() == [("1.50", 7, dt.date(2024, 1, 31))]


@pytest.mark.parametrize(
    "options",
    [
        {"quote_char": ""},
        {"quote_char": ","},
        {"escape_char": "\\\\"},
        {"comment_prefix": ""},
        {"comment_prefix": 1},
        {"separator": "'", "quote_char": "'"},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        gb.read_csv("a.csv", **options)


@pytest.mark.parametrize("schema", [None, {"n": pl.Int64, "x": pl.Float64}])
def test_one_files_decimal_comma_is_not_anothers(schema):
    put("in/a.csv", "n;x\n1;1,5\n")
    put("in/b.csv", "n,x\n2,7\n")
    assert Direct().csv("in", schema=schema)["x"].to_list() == [1.5, 7]
    put("in/b.csv", "n,x\n2,1.234\n")
    if schema:
        assert Direct().csv("in", schema=schema)["x"].to_list() == [1.5, 1.234]
    else:
        with pytest.raises(DataError, match="more than one way"):
            Direct().csv("in")


def test_a_stated_order_of_day_and_month_is_kept():
    put("a.csv", "n,x\n1,01/25/2024\n")
    with pytest.raises(DataError, match="cannot hold '01/25/2024'"):
        Direct().csv("a.csv", schema={"x": pl.Date}, date_format="%d/%m/%Y")


def test_folders_take_any_stated_type():
    put("in/ok=true/at=2024-01-31 10%3A00%3A00/a.csv", "n\n1\n")
    frame = Direct().csv("in", schema={"ok": pl.Boolean, "at": pl.Datetime})
    assert frame.rows() == [(1, True, dt.datetime(2024, 1, 31, 10))]
