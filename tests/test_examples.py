import json
import random
import socket
from collections import Counter
from pathlib import Path

import polars as pl
import pytest

import gridbatch_ops as gb
from tests.conftest import ROOT, python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def books():
    draw = random.Random(1)
    Path("books").mkdir()
    texts = {}
    for name in ("a.txt", "b.txt"):
        lines = (" ".join(f"w{draw.randrange(300)}" for _ in range(5)) for _ in range(60))
        texts[name] = "\n".join(lines)
        Path("books", name).write_text(texts[name])
    return texts


def written(folder):
    lines = (line for part in Path(folder).glob("part-*") for line in part.read_text().splitlines())
    return dict(map(json.loads, lines))


def test_word_count(books):
    expected = Counter(" ".join(books.values()).split())
    printed = python(EXAMPLES / "wordcount.py", "books", CMR_SPLIT_BYTES=500).stdout
    assert printed.startswith(f"600 words, {len(expected)} distinct")
    python(EXAMPLES / "wordcount.py", "books/*.txt", "counts")
    assert written("counts") == expected


def test_inverted_index(books):
    python(EXAMPLES / "inverted_index.py", "books", "index")
    words = set(" ".join(books.values()).split())
    assert written("index") == {w: [n for n in books if w in books[n].split()] for w in words}


def test_grep(books):
    printed = python(EXAMPLES / "grep.py", r"w1\b", "books").stdout.splitlines()
    lines = [line for text in books.values() for line in text.split("\n") if "w1" in line.split()]
    assert lines
    assert [line.rpartition(":")[2] for line in printed] == lines


def test_labelling_pays_once_for_each_prompt():
    prompts = [f"Is {n} odd{'?' * (n % 2)}" for n in range(30)]
    Path("prompts.txt").write_text("\n".join(prompts))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for output, expected in (("first", "Spent $0.06."), ("again", "had 0 calls")):
        printed = python(EXAMPLES / "label_with_api.py", "prompts.txt", output, port).stdout
        assert expected in printed
        assert written(output) == {p: "question" if "?" in p else "statement" for p in prompts}


def test_pagerank_is_one_job(workspace):
    links = {"a": "bc", "b": "c", "c": "a", "d": "ae", "e": ""}
    Path("links").write_text("\n".join(" ".join([page, *to]) for page, to in links.items()))
    ranks = dict.fromkeys(links, 1.0)
    for _ in range(12):
        ranks = {
            page: 0.15 + 0.85 * sum(ranks[p] / len(to) for p, to in links.items() if page in to)
            for page in links
        }
    printed = python(EXAMPLES / "pagerank.py", "links", 12).stdout.splitlines()
    found = {page: float(rank) for rank, page in map(str.split, printed)}
    assert found == pytest.approx(ranks, abs=1e-6)
    assert len(list((workspace / "jobs").iterdir())) == 1


@pytest.mark.parametrize("aws_too", [False, True], ids=["embedded", "aws"])
def test_the_logistics_analyses_find_exactly_the_planted_faults(aws_too, request):
    if aws_too:
        request.getfixturevalue("on_aws")
    python(EXAMPLES / "logistics/generate.py", "data", 8000)
    planted = json.loads(Path("data/planted.json").read_text())
    assert all(planted.values())
    assert json.loads(python(EXAMPLES / "logistics/analyse.py", "data").stdout) == planted
    if not aws_too:
        by_mapreduce = python(EXAMPLES / "logistics/duplicates_by_mapreduce.py", "data")
        assert json.loads(by_mapreduce.stdout) == planted["duplicates"]


def test_pretraining_drops_junk_and_copies_and_repeats_exactly():
    draw = random.Random(5)
    texts = [
        " ".join("".join(draw.choices("abcdefgh", k=5)) for _ in range(200)) for _ in range(60)
    ]
    exact = [text.upper().replace(" ", ",  ") for text in texts[:10]]
    near = [f"{text} and one more line" for text in texts[10:30]]
    junk = ["too short", "1 2 3 " * 50, None]
    lines = (json.dumps({"text": text}) for text in [*texts, *exact, *near, *junk])
    Path("documents.jsonl").write_text("\n".join(lines))
    found = []
    for output, split_bytes in (("a", 9000), ("b", 10**6)):
        python(EXAMPLES / "pretraining.py", "documents.jsonl", output, CMR_SPLIT_BYTES=split_bytes)
        parts = (pl.read_parquet(f"{output}/{name}") for name in ("train", "validation"))
        found.append([part["text"].to_list() for part in parts])
    (train, validation), again = found
    assert [train, validation] == again
    assert len(validation) == 3
    assert sorted(train + validation) == sorted(texts)
    assert train != [text for text in texts if text in train]


def test_the_nightly_job_takes_late_files_into_the_table_and_the_report():
    def night(name, day, *rows):
        Path("landing", name).write_text("\n".join(["order,day,country,amount,updated", *rows]))
        python(EXAMPLES / "nightly.py", "landing", "report", day)

    Path("landing").mkdir()
    first, second = (
        "1,2024-01-01,SE,{},2024-01-01 {}:00:00",
        "2,2024-01-02,NO,5.00,2024-01-02 09:00:00",
    )
    late = "3,2024-01-01,SE,100.00,2024-01-01 08:00:00"
    night("b.csv", "2024-01-01", first.format("1.00", 10), first.format("2.50", 12))
    night("a.csv", "2024-01-02", first.format("9.00", 11), second, late)
    report = (
        pl.read_parquet("report").sort("day").select("country", "len", pl.col("amount").cast(float))
    )
    assert report.rows() == [("SE", 2, 102.5), ("NO", 1, 5.0)]
    assert pl.read_parquet(gb.table("orders").files)["amount"].sum() == 107.5
