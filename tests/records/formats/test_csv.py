"""CSV files as pandas and spreadsheets save them."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.records.formats import detect


def read(text):
    """Each config with its milliseconds, and the warnings."""
    Path("t.csv").write_text(text, "utf-8")
    source, records = detect.read(Path("t.csv"))
    rows = [(record.trial.config, round(record.trial.cost * 1e3, 6)) for record in records]
    return rows, "\n".join(source.warnings)


CLEAN = [({"n": 512}, 1234.5), ({"n": 1024}, 2.25)]


@pytest.mark.parametrize(
    "text",
    [
        ",n,time_ms\n0,512,1234.5\n1,1024,2.25\n",
        ",Unnamed: 0,n,time_ms\n0,7,512,1234.5\n1,3,1024,2.25\n",
        "index,n,time_ms\n0,512,1234.5\n1,1024,2.25\n",
        "Unnamed: 0,n,time_ms\n0,512,1234.5\n0,1024,2.25\n",
        '"","n","time_ms"\n"1",512,1234.5\n"2",1024,2.25\n',
        ",time_ms,n\n0,1234.5,512\n0,2.25,1024\n",
        'n,time_ms\n512,"1,234.5"\n"1,024",2.25\n',
        'n,time_ms\n512,"1.234,5"\n1.024,"2,25"\n',
        "n;time_ms\n512;1.234,5\n1.024;2,25\n",
        "n;time_ms\n512;1,234.5\n1,024;2.25\n",
        "n\ttime_ms\n512\t1,234.50\n1,024\t2.25\n",
        "n;time_ms\n512;1\u202f234,5\n1\xa0024;2,25\n",
        "n;time_ms\n512;1'234.5\n1'024;2.25\n",
    ],
)
def test_it_reads_as_the_clean_file_does(text):
    assert read(text) == (CLEAN, "")


@given(
    st.dictionaries(st.integers(0, 10**7), st.integers(1, 10**9), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([".,", ",.", ", ", ".'", ".", ","]),
)
def test_numbers_are_read_in_any_locale(hundredths, delimiter, marks):
    locale = str.maketrans({".": marks[0], ",": marks[1:]})
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerow(["n", "time_ms"])
    for n, time in hundredths.items():
        writer.writerow([f"{n:,}".translate(locale), f"{time / 100:,.2f}".translate(locale)])
    assert read(text.getvalue()) == ([({"n": n}, t / 100) for n, t in hundredths.items()], "")


@pytest.mark.parametrize("text", ["n\ttime_ms\n512\t3\n1,024\t2\n", "n;time_ms\n8;950\n9;1.024\n"])
def test_a_number_that_could_be_either_is_refused(text):
    with pytest.raises(at.InputError, match=r"line 3: '1.024' may be 1\.024 or 1024"):
        read(text)


def test_text_with_commas_and_a_knob_called_index_stay_as_they_are():
    rows, warnings = read('index,tile,time_ms\n0,"2,8",1.5\n0,"16,128",1.024\n')
    assert rows == [({"index": 0, "tile": "2,8"}, 1.5), ({"index": 0, "tile": "16,128"}, 1.024)]
    assert not warnings


def test_an_unnamed_column_that_is_no_index_is_refused():
    with pytest.raises(at.InputError, match="a name of its own"):
        read(",n,time_ms\n8,1,1\n16,1,2\n8,2,3\n16,2,4\n")


def test_knobs_after_the_time_are_found():
    rows, warnings = read("op,time_ms,n,watts\nf,4,8,10.5\nf,1,16,11.5\nf,3,32,12.5\n")
    assert rows == [({"op": "f", "n": n}, ms) for n, ms in ((8, 4), (16, 1), (32, 3))]
    assert "the knobs include 'n'" in warnings
    rows, _ = read("a,time_ms,b\n1,1,0.5\n1,2,0.25\n2,3,0.5\n2,4,0.25\n")
    assert [config["b"] for config, _ in rows] == [0.5, 0.25] * 2
    assert "'mode', after time_ms, is not read" in read("a,time_ms,mode\n1,1,x\n2,1,y\n")[1]


@pytest.mark.parametrize(
    ("text", "differing"),
    [
        ("k,time_ms,watts\n1,9,30\n1,1,10\n2,4,5\n1,2,20\n", "'watts'"),
        ("k,time_ms,heat\n1,9,60\n1,1,61\n1,2,60\n2,4,60\n2,4,60\n2,4,60\n", "'heat'"),
        ("k,time_ms\n1.1,9\n1.10,1\n1.1,2\n2,4\n", "'k'"),
        ("k,time_ms,run,metric:watts\n1,9,0,3\n1,1,1,4\n1,2,2,3\n2,4,0,4\n", None),
    ],
)
def test_unlike_rows_are_not_merged_in_silence(text, differing):
    rows, warnings = read(text)
    assert [ms for _, ms in rows] == [2, 4]
    assert (
        f"lines 2 and 3: rows that differ in {differing}" in warnings if differing else not warnings
    )


async def test_a_results_dataframe_is_read_back_as_pandas_saves_it():
    pytest.importorskip("pandas")
    task = at.Objective(lambda x: x + 0.5, {"x": [1, 2000]}, name="f", workload={"n": "a"})
    (await at.tune(task, strategy="grid", workers=1)).to_dataframe().to_csv("t.csv")
    source, records = detect.read(Path("t.csv"))
    found = [
        (record.task_key.workload, record.trial.config, record.trial.cost) for record in records
    ]
    assert found == [({"n": "a"}, {"x": 1}, 1.5), ({"n": "a"}, {"x": 2000}, 2000.5)]
    assert not source.warnings
