from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from tests.conftest import command, python, script
from tests.mapreduce.test_splitting import calls, noted


def labelled(factor=2):
    def label(row):
        noted(row["n"])
        return row | {"label": row["n"] * factor}

    return gb.read_csv("in.csv").map(label).sort("n", descending=True).checkpoint("labels")


def test_a_checkpoint_serves_any_later_job_until_its_code_or_its_input_changes(capsys):
    Path("in.csv").write_text("n\n1\n2\n")
    with pytest.raises(cmr.JobFailedError):
        labelled().filter(pl.col("n") > 1).select("n").map(lambda _: 1 / 0).head(1).count()
    assert labelled().collect().rows() == [(2, 4), (1, 2)]
    assert labelled().tail(1).to_dataset().collect() == [{"n": 1, "label": 2}]
    assert "read the checkpoint labels" in labelled().explain()
    assert calls().total() == 2
    assert labelled(3).collect().rows() == [(2, 6), (1, 3)]
    assert "Changed: a value or a function used by label." in capsys.readouterr().err
    Path("in.csv").write_text("n\n50\n")
    assert labelled(3).collect().rows() == [(50, 150)]


def test_a_later_run_reads_records_of_the_scripts_own_class_even_after_gc():
    job = script("""
        class Label:
            def __init__(self, n):
                open("calls", "a").write(f"{n}\\n")
                self.n = n
        labels = cmr.from_items([1, 2]).map(Label).checkpoint("labels")
        print([label.n for label in labels.map(lambda label: label).collect()])
    """)
    assert python(job).stdout == "[1, 2]\n"
    command("gc", "--older-than-days", 0)
    assert python(job).stdout == "[1, 2]\n"
    assert calls().total() == 2
    assert command("checkpoints").stdout.startswith("labels  job ")
    command("checkpoints", "--drop", "labels")
    assert "Removed 2 jobs" in command("gc", "--older-than-days", 0).stdout


def test_a_name_stands_for_one_result():
    both = cmr.from_items([1]).checkpoint("a").union(cmr.from_items([2]).checkpoint("a"))
    with pytest.raises(cmr.UsageError, match="Two checkpoints"):
        both.count()
    with pytest.raises(cmr.UsageError, match="name"):
        both.checkpoint("")
