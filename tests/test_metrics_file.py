import csv
import uuid
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftaught.run.metrics_file import MetricsFile

pytestmark = pytest.mark.quick
NAMES = st.sampled_from(["a", "b", 'loss/x,"y"', "loss/año\nz"])
ENTRIES = st.lists(st.tuples(st.integers(0, 2), st.dictionaries(NAMES, st.floats(), min_size=1)), max_size=8)


def write(log, entries, step=0):
    for advance, metrics in entries:
        step += advance
        log.log_metrics(metrics, step)
    return step


@given(before=ENTRIES, lost=ENTRIES, after=ENTRIES, cut=st.integers(0, 30))
def test_rewinding_forgets_all_that_followed_the_checkpoint(before, lost, after, cut):
    whole, killed = (MetricsFile(Path(f"{uuid.uuid4().hex}.csv")) for _ in range(2))
    whole.rewind({})
    write(whole, before + after)

    killed.rewind({})
    step = write(killed, before)
    row = dict(killed.last_row)
    write(killed, lost, step)
    with killed.path.open("ab") as file:
        file.write(b'99,0.5,"half a row and more than that'[:cut])
    resumed = MetricsFile(killed.path)
    resumed.rewind(row)
    write(resumed, after, step)
    assert resumed.path.read_bytes() == whole.path.read_bytes()


def test_one_row_per_step_with_columns_added_as_they_come():
    log = MetricsFile(Path("metrics.csv"))
    log.rewind({})
    write(log, [(0, {"b": 0.25}), (1, {"b": 3e9}), (0, {"a,x": 2})])
    with log.path.open() as file:
        assert list(csv.reader(file)) == [["step", "a,x", "b"], ["1", "", "0.25"], ["2", "2", "3000000000"]]


@pytest.mark.parametrize(
    "text",
    [
        'step,a,b\n10,0.5,"20,480"\n"1,000",1.125,"2,048,000"\n',
        "step;a;b\n10;0,5;20.480\n1.000;1,125;2.048.000\n",
        "step\ta\tb\n10\t0,5\t20\u202f480\n1\u202f000\t1,125\t2\u202f048\u202f000\n",
    ],
)
def test_thousands_are_told_from_decimals(text):
    Path("metrics.csv").write_text(text)
    MetricsFile(Path("metrics.csv")).rewind({"step": "2000", "a": "1"})
    assert Path("metrics.csv").read_text() == "step,a,b\n10,0.5,20480\n1000,1.125,2048000\n2000,1,\n"
