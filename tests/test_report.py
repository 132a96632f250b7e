import base64
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stored import STORED

from selftaught.report.runs import read_runs

HOSTILE = '<img src=x onerror="alert(1)"><script>$x^_&amp;'
PLAIN_TAGS = {"html", "head", "meta", "style", "title", "body", "h1", "h2", "p", "div", "pre", "img"}
PLAIN_TAGS |= {"table", "tr", "th", "td", "details", "summary"}


class Page(HTMLParser):
    """The page's texts, and those of each picture by its description."""

    def __init__(self, path):
        super().__init__()
        self.texts, self.pictures = [], {}
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        assert tag in PLAIN_TAGS
        if tag == "img":
            assert [name for name, _ in attrs] == ["alt", "src"]
            kind, _, content = attrs[1][1].removeprefix("data:image/").partition(";base64,")
            content = base64.b64decode(content)
            texts = (
                [text.strip() for text in ElementTree.fromstring(content).itertext()] if kind == "svg+xml" else content
            )
            self.pictures[attrs[0][1]] = texts

    def handle_data(self, data):
        self.texts += [data] * bool(data.strip())


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", "stored", symlinks=True))


def write_run(name, metrics, config="model: {}"):
    Path(name).mkdir(parents=True)
    Path(name, "metrics.csv").write_bytes(metrics if isinstance(metrics, bytes) else metrics.encode())
    Path(name, "config.yaml").write_text(config)
    return Path(name)


@pytest.mark.usefixtures("stored", "quick_starts")
def test_each_workload_has_its_own_picture(cli):
    newest = Path("rlvr/rounds/001/rollout-01.jsonl")
    row = json.loads(newest.read_text().splitlines()[0]) | {"answer": HOSTILE, "reward": 9}
    newest.write_text(newest.read_text() + json.dumps(row) + "\n")
    before = sorted(Path().rglob("*"))
    cli("report", "curriculum", "ppo", "unroll", "rlvr", "--out", "../all.html")
    assert sorted(Path().rglob("*")) == before
    page = Page("../all.html")
    assert {"sums", "words"} <= set(page.pictures["Topic mixture"])
    assert page.pictures["An episode"].startswith(b"GIF8")
    assert row["kind"] in page.pictures["Mean reward by task type"]
    assert HOSTILE in page.texts
    assert any(title.startswith("Training programs") and "search" in texts for title, texts in page.pictures.items())

    Path("unroll/test.json").write_text(json.dumps({"step": 2, "test/speedup": 1.25, "test/speedup/blur": 1.25}))
    cli("report", "unroll")
    assert {"blur", "1.250"} <= set(Page("unroll/report.html").pictures["Held-out programs, tested at step 2"])


@pytest.mark.quick
def test_runs_are_overlaid_with_their_differences_and_names_stay_text(cli):
    name = HOSTILE[:37]
    for folder, lr in ((name, 0.1), ("_b", 0.2)):
        write_run(
            folder,
            "step,train/loss,topic_weight/$_<b>\n1,3,1\n2,2,1\n",
            f"model: {{class_path: A, init_args: {{lr: {lr}, width: 8}}}}",
        )
    cli("report", name, "_b")
    page = Page("report.html")
    assert {name, "_b"} <= set(page.pictures["train/loss"])
    assert "$_<b>" in page.pictures["Topic mixture"]
    differences = page.texts[page.texts.index("Settings") + 1 : page.texts.index("All settings")]
    assert differences == [name, "_b", "model.lr", "0.1", "0.2"]


@pytest.mark.quick
def test_runs_of_one_name_are_told_apart():
    paths = [write_run(f"{parent}/run", "step\n") for parent in "ab"]
    assert [run.name for run in read_runs([*paths, Path("a/../a/run")])] == ["a/run", "b/run"]


METRICS = "step,train/loss,val/loss\n10,2.5,\n20,nan,2.25\n30,1.125,\n"


@pytest.mark.quick
@given(st.integers(0, len(METRICS)), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"]))
def test_a_file_cut_anywhere_gives_only_whole_rows(length, encoding, newline):
    shutil.rmtree("run", ignore_errors=True)
    (run,) = read_runs([write_run("run", METRICS[:length].replace("\n", newline).encode(encoding))])
    rows = METRICS[:length].count("\n") - 1
    points = {(name, *point) for name, curve in run.curves.items() for point in zip(*curve, strict=True)}
    assert points == set([("train/loss", 10, 2.5), ("val/loss", 20, 2.25), ("train/loss", 30, 1.125)][: max(rows, 0)])


@pytest.mark.quick
def test_a_run_that_has_logged_nothing_yet_and_what_is_no_run(cli):
    cli("report", write_run("new", ""))
    assert "Nothing has been logged yet." in Page("new/report.html").texts
    assert "not a run directory" in cli("report", "nowhere", status=2).err
    assert "not an HTML file" in cli("report", "new", "--out", "new/config.yaml", status=2).err
    assert "comma-separated" in cli("report", write_run("excel", "step;loss\n1;2\n"), status=2).err
