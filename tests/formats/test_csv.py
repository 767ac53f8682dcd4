import csv
import datetime as dt
import io
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cmr.errors import DataError, UsageError
from cmr.formats.compression import compressed
from cmr.formats.csv import rows as csv_rows
from cmr.formats.csv.grammar import Dialect
from cmr.formats.csv.options import CsvOptions
from cmr.formats.csv.regular import Regular
from tests.formats.direct import Direct, put

CLEAN = "id,name,price,day\n1,Zo\u00eb,1.5,2024-01-31\n2,,1234.25,2024-02-01\n"
ROWS = [
    {"id": 1, "name": "Zo\u00eb", "price": 1.5, "day": dt.date(2024, 1, 31)},
    {"id": 2, "name": None, "price": 1234.25, "day": dt.date(2024, 2, 1)},
]


def read(content, split_bytes=None, **options):
    return Direct(split_bytes).csv(put("a.csv", content), **options)


def column(values, separator=",", **options):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([("n", "x"), *enumerate(values)])
    return read(buffer.getvalue(), **options)["x"]


def days(first, second):
    return CLEAN.replace("2024-01-31", first).replace("2024-02-01", second)


@settings(max_examples=120)
@given(
    st.lists(st.tuples(*[st.text('a,"\n\r \u00e9', min_size=1, max_size=5)] * 2), max_size=6),
    st.integers(1, 25),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "cp1252"]),
    st.booleans(),
)
def test_rows_never_depend_on_the_split_size(rows, split_bytes, quoting, encoding, by_polars):
    buffer = io.StringIO()
    csv.writer(buffer, quoting=quoting).writerows([("a", "b\nc"), *rows])
    put("a.csv", buffer.getvalue().encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_rows, "_WORTH_POLARS_BYTES", 0 if by_polars else 1 << 30)
        direct = Direct(split_bytes, budget_bytes=128 * 7)
        frame = direct.csv("a.csv", encoding=encoding, keep_blank_rows=True)
    assert (frame.columns, frame.rows()) == (["a", "b\nc"], rows)


@settings(max_examples=120)
@given(st.text('a1,,""\n\n\r ', max_size=40), st.integers(1, 15))
def test_neither_do_the_rows_and_skips_of_a_broken_file(body, split_bytes):
    put("a.csv", f"\nx,y\n{body}")
    whole, cut = Direct(max_bad_records=99), Direct(split_bytes, 128 * 5, max_bad_records=99)
    options = {"separator": ",", "skip_rows": 1}
    assert cut.csv("a.csv", **options).rows() == whole.csv("a.csv", **options).rows()
    assert cut.skipped == whole.skipped


def test_a_quoted_field_that_looks_like_rows(root):
    inside = "1,2\n" * 30
    frame = Direct(25).csv(put(f"{root}/a.csv", f'a,b\n1,"{inside}"\n3,x\n'))
    assert frame.rows() == [(1, inside), (3, "x")]


SAVED_AS = {
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": "\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "padding": CLEAN.replace("id,name", " id , name").replace(",1.5", ", 1.5 "),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "separator after rows": CLEAN.replace("1\n", "1,\n"),
    "thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "day first": days("31/01/2024", "01/02/2024"),
    "month first": days("1/31/2024", "2/1/2024"),
    "dotted dates": days("31.01.2024", "01.02.2024"),
    "month names": days('"Jan 31, 2024"', '"February 1, 2024"'),
}


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize("split_bytes", [None, 17])
def test_as_spreadsheets_save_it(how, split_bytes):
    assert read(SAVED_AS[how], split_bytes).to_dicts() == ROWS


@pytest.mark.parametrize(
    ("content", "hint", "options"),
    [
        ("Sales\n\n" + CLEAN, "skip_rows=2", {"skip_rows": 2}),
        ("Sales,,,\nBy day,,,\n" + CLEAN, "skip_rows=2", {"skip_rows": 2}),
        ("Sales, 2024\n" + CLEAN.replace(",", ";"), "skip_rows=1", {"skip_rows": 1}),
        (CLEAN.encode("cp1252"), "encoding=", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
        (CLEAN.encode("utf-16-le"), "encoding=", {"encoding": "utf-16-le"}),
        (days("31/01/24", "01/02/24"), "date_format='%d/%m/%y'", {"date_format": "%d/%m/%y"}),
        (
            CLEAN.replace("1.5", '"1,5"').replace("1234.25", '"1234,25"'),
            "decimal_comma=True",
            {"decimal_comma": True},
        ),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(content, hint, options):
    with pytest.raises(DataError, match=rf"a\.csv.*{hint}"):
        read(content)
    assert read(content, 11, **options).to_dicts() == ROWS


def test_ambiguous_values_are_never_guessed():
    for values, separator in [(["01/02/2024"], ","), (["1,234"], ","), (["7", "1.234"], ";")]:
        with pytest.raises(DataError, match=f"more than one way.*{values[-1]}"):
            column(values, separator)
        assert column(values, separator, schema={"x": pl.String}).to_list() == values
    assert column(["01/02/2024 10:30"], date_format="%m/%d/%Y")[0] == dt.datetime(
        2024, 1, 2, 10, 30
    )
    assert column(["1.234"], ";", decimal_comma=True)[0] == 1234
    assert column(["1.234"], ";", decimal_comma=False)[0] == 1.234
    with pytest.raises(DataError, match=r"line 2: .*'1\.234'.*decimal_comma="):
        column(["1.234", "oops"], ";", schema={"x": pl.Float64})
    with pytest.raises(DataError, match="separator="):
        read("a,b;c\n1,2;3\n")


@pytest.mark.parametrize(
    "values",
    [
        ["00123", "5"],
        ["1234567890123456789012345"],
        ["10000000000000000000000"],
        ["9223372036854775808"],
        ["1e5", "2E3"],
        ["+4912345"],
        ["123 456 789"],
        ["192.168.100.200"],
        ["9007199254740993", "0.5"],
        ["0.1234567890123456789"],
        ["1.0e999", "1.0e-999"],
        ["1", "true"],
        ["NA", "null", "1"],
        ["2024-02-30"],
        ["2016-12-31T23:59:60"],
        ["1.2.10"],
        [" "],
        ["x^", "\ufeffy"],
    ],
)
def test_what_a_type_would_change_stays_text(values):
    assert column(values).to_list() == values
    assert column(values, split_bytes=4).to_list() == values


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["-9223372036854775808", ""], [-(2**63), None]),
        (["1", "1e-07", "0.10000000000000001", "-inf"], [1.0, 1e-7, 0.1, float("-inf")]),
        (["TRUE", "false"], [True, False]),
        (["2024-01-31T10:00:00.5+01:00"], [dt.datetime(2024, 1, 31, 9, 0, 0, 500_000, dt.UTC)]),
        (["1/31/2024 1:05 PM"], [dt.datetime(2024, 1, 31, 13, 5)]),
    ],
)
def test_types(values, expected):
    found = column(values).to_list()
    assert (found, type(found[0])) == (expected, type(expected[0]))


def test_nanoseconds_are_kept():
    assert column(["1970-01-01 00:00:00.000000001"]).cast(pl.Int64).to_list() == [1]
    assert column(["2500-01-01 00:00:00.000000001"]).dtype == pl.String


def test_the_last_row_of_the_last_file_decides_too(root):
    put(f"{root}/1.csv.gz", compressed(b"a,b\n" + b"1,2\n" * 20_000, ".gz"))
    put(f"{root}/2.csv", "")
    put(f"{root}/3.csv", "a,b\n")
    put(f"{root}/4.csv", "b,a\n" + "2,1\n" * 20_000 + "x,0.5")
    frame = Direct(30_000).csv(root)
    assert frame.schema == {"a": pl.Float64, "b": pl.String}
    assert frame.rows() == [(1.0, "2")] * 40_000 + [(0.5, "x")]


@pytest.mark.parametrize(
    ("first", "late"),
    [("1", "0.5"), ("1", "007"), ("1", " 2"), ("0.5", "x"), ("0.5", "9007199254740993"), ("1", "")],
)
def test_a_late_value_counts_as_an_early_one_does(first, late):
    filler = f"{first},{first}\n" * 30_000
    put("late.csv", f"a,b\n{filler}{first},{late}\n,\n{filler}{late},{first}\n{filler}")
    early = read(f"a,b\n{first},{late}\n{late},{first}\n")
    found = Direct(1 << 30, budget_bytes=128 * 20_000).csv("late.csv")
    assert (found.schema, found.height) == (early.schema, 90_002)
    assert found[[30_000, 60_001]].rows() == early.rows()


def test_files_without_rows():
    assert read("").shape == (0, 0)
    assert read("a,b\n", 1, schema={"b": pl.Int8}).schema == {"a": pl.String, "b": pl.Int8}


def test_headers():
    assert read(",a,a\n0,1,2\n").columns == ["column_0", "a", "a_2"]
    assert read("1,2\n", has_header=False).to_dicts() == [{"column_0": 1, "column_1": 2}]
    named = read("1,2\n", has_header=False, schema={"a": pl.Int8, "b": pl.String})
    assert named.to_dicts() == [{"a": 1, "b": "2"}]
    assert read("^a.*$,*\n01/31/2024,2\n").rows() == [(dt.date(2024, 1, 31), 2)]
    with pytest.raises(UsageError, match="schema names 'c'"):
        read("a,b\n", schema={"c": pl.Int8})
    with pytest.raises(DataError, match="has_header=False"):
        Direct().csv([put("1.csv", "a,b\n1,2\n"), put("2.csv", "3,4\n5,6\n")])
    more = Direct().csv(["1.csv", put("2.csv", "c,a\n3,4\n")])
    assert more.rows() == [(1, 2, None), (4, None, 3)]


def test_only_the_wanted_columns_are_weighed():
    assert read("a,b\n1,01/02/2024\n", columns=["a"]).to_dicts() == [{"a": 1}]


def test_stated_types_take_what_fits_and_reject_the_rest():
    cases = [
        (pl.Int8, ["007", "1.0", " +3", "NA"], [7, 1, 3, None], ["1.9", "128", "x"]),
        (pl.Float32, ["1e5", "0.5"], [1e5, 0.5], ["1e99", "1,5"]),
        (pl.Decimal(5, 2), ["1.5", "1.250"], [Decimal("1.5"), Decimal("1.25")], ["1.239", "1234"]),
        (pl.Int32, ["12 000", "3"], [12_000, 3], []),
        (pl.Boolean, ["1", "False"], [True, False], ["2"]),
        (pl.Date, ["2024-01-31", "5 Feb 2024"], [dt.date(2024, 1, 31), dt.date(2024, 2, 5)], ["x"]),
        (pl.Date, ["2024-01-31"], [dt.date(2024, 1, 31)], ["2024-01-31 10:00", "01/02/2024"]),
        (pl.Datetime("ms"), ["2024-01-31"], [dt.datetime(2024, 1, 31)], ["2024-01-31T00:00:00Z"]),
        (pl.Datetime, ["2024-01-31 10:00"], [dt.datetime(2024, 1, 31, 10)], []),
        (pl.Time, ["10:30", "1:02:03"], [dt.time(10, 30), dt.time(1, 2, 3)], ["25:00"]),
        (pl.Enum(["a"]), ["a"], ["a"], ["b"]),
    ]
    for dtype, good, expected, bad in cases:
        put("a.csv", "n,x\n" + "".join(f'"\n","{value}"\n' for value in [*good, *bad]))
        direct = Direct(max_bad_records=9)
        values = direct.csv("a.csv", schema={"x": dtype}, null_values="NA")["x"]
        assert (values.dtype, values.to_list()) == (dtype, expected)
        assert direct.skipped_lines == [2 + 2 * (len(good) + n) for n in range(len(bad))]


@pytest.mark.parametrize("split_bytes", [None, 30_000])
def test_bad_rows_are_each_named_once(split_bytes):
    filler = b"1,x\n" * 10_000
    put(
        "a.csv",
        b"a,b\n" + filler + b'2\n3,x,y\n4,"x"y\n5,\xff\n6,5" disk\n' + filler + b'7,"x\n8,x',
    )
    with pytest.raises(DataError, match=r"a\.csv, line 10,002: 1 field where the header has 2"):
        Direct(split_bytes).csv("a.csv", ["a"])
    direct = Direct(split_bytes, max_bad_records=9)
    frame = direct.csv("a.csv")
    assert frame.filter(pl.col("a") > 1).rows() == [(6, '5" disk'), (8, "x")]
    assert direct.metrics["input_records"] == frame.height == 20_002
    assert direct.skipped_lines == [10_002, 10_003, 10_004, 10_005, 20_007]


def test_an_endless_record_is_refused():
    opening, more = compressed(b'a,b\n1,2\n3,"', ".zst"), compressed(b"xxx\n" * 250_000, ".zst")
    with pytest.raises(DataError, match="record at byte 8 is longer than the limit of 64 MiB"):
        Direct().csv(put("a.csv.zst", opening + more * 10_000))


def test_hive_folders():
    put("t/day=2024-01-31/code=007/a.csv", "x\n1\n")
    put("t/day=2024-02-01/code=a%2Fb/a.csv", "x\n2\n")
    assert Direct().csv("t").rows() == [
        (1, dt.date(2024, 1, 31), "007"),
        (2, dt.date(2024, 2, 1), "a/b"),
    ]
    assert Direct().csv("t", ["code"]).rows() == [("007",), ("a/b",)]


@pytest.mark.parametrize(
    "options",
    [
        {"separator": ";;"},
        {"skip_rows": -1},
        {"null_values": [1]},
        {"schema": {"a": "int"}},
        {"schema": {"a": pl.List(pl.Int8)}},
        {"encoding": "klingon"},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        read("a\n", **options)


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from([*'a1,,"\n\r #\\', '""', ',"a"', "1,2\n", "x,y\n", "\r\n"]), max_size=9
    ),
    st.sampled_from([",", "\t", ", "]),
    st.sampled_from([{}, {"escape_char": "\\"}, {"quote_char": None}, {"comment_prefix": "#"}]),
    st.booleans(),
)
def test_a_block_is_proved_only_if_each_record_is_regular(signs, separator, more, keep_blank):
    options = CsvOptions.checked(**more).dialect(separator, ours=False)
    data = f"1,2\n{''.join(signs)}\n".replace(",", separator[0]).encode()
    regular = Regular(options, 2, keep_blank, f"x{separator[0]}y".encode())
    for expected in ({}, {0: "1"}):
        if proof := regular.prove(data, expected):
            assert regular.run.fullmatch(data)
            assert proof.lines == len(data.splitlines())


@pytest.mark.parametrize("row", ["1,a", '"1","a,""b""\n\nc"', "1,\r", ',"\r"'])
def test_usual_blocks_are_proved(row):
    regular = Regular(Dialect(","), 2, False, b"x,y")
    assert regular.prove(f"{row}\n".encode() * 3, {})


@pytest.mark.parametrize(
    ("first", "late", "dtype"),
    [
        ("2024-02-29", "2023-02-29", pl.String),
        ("2024-02-29", "2000-02-29", pl.Date),
        ("2024-01-01T10:00:00Z", "2024-01-01T24:00:00Z", pl.String),
        ("2024-01-01 10:00:00", "2024-01-01 10:00:00.123456789", pl.Datetime("ns")),
        ("true", "1", pl.String),
    ],
)
def test_a_late_date_counts_as_an_early_one_does(first, late, dtype, monkeypatch):
    monkeypatch.setattr(csv_rows, "_WORTH_POLARS_BYTES", 0)
    put("a.csv", "n,x\n" + f"1,{first}\n" * 9000 + f"1,{late}\n")
    assert Direct(budget_bytes=128 * 30_000).csv("a.csv").schema["x"] == dtype


@pytest.mark.parametrize("zone", ["", "Z", "+02:00"])
def test_times_of_many_widths(zone):
    clocks = ["10:00:00.120", "10:00:00", "9:00:00.5000", "10:00:00.000001", "10:00:00.12"]
    expected = [
        dt.datetime.fromisoformat(f"2024-01-31T{'0' * (c[0] == '9')}{c}{zone}") for c in clocks
    ]
    for turn in range(len(clocks)):
        texts = [f"2024-01-31T{clock}{zone}" for clock in clocks[turn:] + clocks[:turn]]
        assert column(texts).to_list() == expected[turn:] + expected[:turn]


def test_one_late_value_in_a_wide_file():
    header, row = ",".join(f"c{n}" for n in range(300)), "1," * 299
    put("a.csv", f"{header}\n" + f"{row}1\n" * 200 + f"{row}007\n")
    assert Direct(budget_bytes=128 * 30_000).csv("a.csv").dtypes == [pl.Int64] * 299 + [pl.String]


def test_a_decimal_may_have_an_exponent():
    direct = Direct(max_bad_records=9)
    put("a.csv", "a\n0E-8\n1.5e3\n2\n-1E-8\n1E-9\n1E+30\n")
    values = direct.csv("a.csv", schema={"a": pl.Decimal(20, 8)})["a"].to_list()
    assert (values, direct.skipped_lines) == ([0, 1500, 2, Decimal("-1E-8")], [6, 7])


def test_errors_advise_only_what_can_help():
    with pytest.raises(DataError, match=r"state pl.Datetime\('us', 'UTC'\)"):
        Direct().csv(put("a.csv", "a\n2024-01-31T10:00:00Z\n"), schema={"a": pl.Datetime})
    with pytest.raises(DataError, match="See null_values= for"):
        Direct().csv("a.csv", schema={"a": pl.Boolean})
    paths = [put("1.csv", "1,2\n"), put("2.csv", "1,2,3\n")]
    with pytest.raises(DataError, match="as many columns"):
        Direct().csv(paths, has_header=False, schema={"a": pl.Int8, "b": pl.Int8})


def test_a_file_with_both_spellings_does_not_hide_a_clash_between_the_others():
    put("in/a.csv", "k,id\n1,2\n")
    put("in/b.csv", "k,id,ID\n1,2,3\n")
    put("in/c.csv", "k,ID\n1,2\n")
    with pytest.raises(DataError, match=r"'ID'.*'id', which differs only in case"):
        Direct().csv("in")
