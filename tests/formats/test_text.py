import io
import tracemalloc
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cmr
from cmr.connectors import text
from cmr.errors import ChangedError, DataError, UsageError
from cmr.formats import blocks
from cmr.formats.compression import compressed
from tests.formats.direct import Direct, put

SUFFIXES = [".gz", ".bz2", ".xz", ".zst"]
TEXTS = st.text("ab\n\n\r\u00e9\u20ac\U0001f600\u2028\x0c\ufeff", max_size=30)


def python_lines(data):
    return [line.removesuffix("\n") for line in io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")]


@settings(max_examples=200)
@given(st.lists(TEXTS, min_size=1, max_size=3), st.integers(1, 12), st.integers(1, 9))
def test_lines_never_depend_on_the_split_or_block_size(texts, split_bytes, block_bytes):
    paths = [put(f"{number}.txt", content) for number, content in enumerate(texts)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK_BYTES", block_bytes)
        patch.setattr(blocks, "_OVERSHOOT_BYTES", 2)
        lines = Direct(split_bytes).lines(paths)
    assert lines == [line for content in texts for line in python_lines(content.encode())]


@pytest.mark.parametrize("split_bytes", [1, 5, None])
def test_what_ends_a_line(root, split_bytes):
    put(f"{root}/1", "\ufeffa\n\nb")
    put(f"{root}/2", "")
    put(f"{root}/3", "\ufeffa\r\n\r\n\ufeff\u20ac\u2028\x0c\n")
    assert Direct(split_bytes).lines(root) == ["a", "", "b", "a", "", "\ufeff\u20ac\u2028\x0c"]


def test_a_line_far_longer_than_a_split(root):
    lines = ["a", "x" * 100_000, "b"]
    assert Direct(20_000).lines(put(f"{root}/long", "\n".join(lines))) == lines


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_member_is_read_and_damage_is_an_error(root, suffix):
    first, second = compressed(b"a\nb", suffix), compressed(b"c\n" + b"d\n" * 300_000, suffix)
    path = f"{root}/x{suffix}"
    assert Direct(1).lines(put(path, first + second + b"\0" * 4)) == ["a", "bc", *["d"] * 300_000]
    with pytest.raises(DataError, match=f"x{suffix} is cut short"):
        Direct().lines(put(path, first + second[:-3]))
    with pytest.raises(DataError, match=f"x{suffix} is damaged"):
        Direct(max_bad_records=9).lines(put(path, first + b"?" + second[1:]))


def test_a_huge_decompressed_stream_is_never_held():
    direct = Direct()
    put("big.zst", compressed(b"x" * 999_999 + b"\n", ".zst") * 200)
    reader = direct.prepared(cmr.read_text("big.zst").node)
    (part,) = direct.in_a_task(reader.parts)
    tracemalloc.start()
    count = direct.in_a_task(lambda: sum(1 for _ in islice(reader.read(part.detail), 1000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200
    assert peak < 16 << 20


def test_an_endless_line_is_refused():
    put("bomb.zst", compressed(b"x" * (1 << 20), ".zst") * 100_000)
    with pytest.raises(DataError, match=r"bomb\.zst: the line at byte 0 .* limit of 64 MiB"):
        Direct().lines("bomb.zst")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-8-sig", "gb18030"])
def test_a_stated_encoding(encoding):
    put("a", "caf\u00e9\r\n\u20ac5\n".encode(encoding))
    assert Direct(2).lines("a", encoding) == ["caf\u00e9", "\u20ac5"]


@pytest.mark.parametrize("split_bytes", [3, None])
def test_another_encoding_is_an_error_that_names_the_line_and_the_option(split_bytes):
    put("a.txt", b"one\r\ntwo\ncaf\xe9\nfour")
    with pytest.raises(DataError, match=r"a\.txt, line 3: .* encoding="):
        Direct(split_bytes).lines("a.txt")
    assert Direct(split_bytes, max_bad_records=1).lines("a.txt") == ["one", "two", "four"]
    assert Direct(split_bytes).lines("a.txt", errors="replace")[2] == "caf\ufffd"


def test_an_unknown_encoding_is_refused():
    with pytest.raises(UsageError, match="encoding='zip'"):
        Direct().lines(put("a", "a"), "zip")


def test_a_replaced_input_is_an_error_and_never_skipped(root):
    direct = Direct(2, max_bad_records=9)
    reader = direct.prepared(cmr.read_text(put(f"{root}/a", "1\n2\n")).node)
    put(f"{root}/a", "3\n4\n")
    with pytest.raises(ChangedError):
        direct.read(reader)


def test_json_values_and_their_bad_lines():
    deep = "[" * 100_000 + "]" * 100_000
    brackets = "[" * 300
    lines = ['{"a": 1}', "", " [1.0, 100000000000000000001] ", "{", "1 2", deep, f'"{brackets}"']
    direct = Direct(50_000, max_bad_records=3)
    values = direct.values(put("a.jsonl", "\r\n".join(lines)))
    assert values == [{"a": 1}, [1.0, 10**20 + 1], brackets]
    assert direct.skipped_lines == [4, 5, 6]
    assert "limit of 200 levels" in direct.skipped[2].error
