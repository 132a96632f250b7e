"""What is shown before training, and `prepare` in parts."""

import json
import os
import re
import shutil
import sys
import threading
from pathlib import Path

import cluster
import pytest
from cluster import slurm, wait_for
from support import same_weights
from test_corpus import HOLDOUT, numbered, tokenised, write  # noqa: F401

from selftaught import UserError
from selftaught.datamodules import texts
from selftaught.files import parts
from selftaught.language import survey
from selftaught.language.corpus import Corpus
from selftaught.language.reading.fields import Fields
from selftaught.language.store import entries, workshop

quick = pytest.mark.quick


def table_in(text):
    lines = text[text.index("topic  ") :].splitlines()
    return {cells[0]: cells[1:] for line in lines if len(cells := re.split(r"  +", line)) > 7}


@quick
def test_the_table_shows_what_is_trained_on_and_what_is_not(cli, fit):
    write("books/a.jsonl", [*(f"\x1b[2J\u202e\n{index:03d}" for index in range(100)), " "])
    with Path("books/a.jsonl").open("a") as file:
        file.write("oops\n{oops\n")
    write("books/b.jsonl", numbered(50))
    Path("books/picture.png").write_bytes(b"\x89PNG" + bytes(50))
    fit = [*fit, "--data.corpus", "books", "--data.tokenizer", "characters", "--data.total_steps", 1]
    table = table_in(said := cli(*fit, "--run_dir", "run").err)
    assert table == table_in(cli("prepare", *fit[1:]).err) == table_in(Path("run/topics.txt").read_text())
    documents, tokens = (list(map(int, table["a"][at : at + 3])) for at in (0, 3))
    assert (sum(documents), tokens) == (100, [10 * count for count in documents])
    assert table["a"][7] == "2: invalid JSON; 1: text is blank"
    assert table["a"][6].startswith(r"\x1b[2J\u202e\n0")
    assert table["picture"][7] == "1: file, a binary file"
    assert "--data.clusters" not in said


@quick
def test_many_topics_share_a_line_and_one_is_told_how_to_get_more(cli, fit, monkeypatch):
    monkeypatch.setattr(texts, "_TOPICS_SHOWN", 1)
    table = table_in(cli("prepare", *fit[1:]).err)
    assert [*table][2:] == ["(2 more)", "(all)"]
    assert sum(map(int, table["(all)"][:3])) == 180
    said = cli("prepare", *fit[1:], "--data.corpus", "library/sums.jsonl").err
    assert "--data.topic_field or --data.clusters" in said


@quick
def test_one_note_of_many_shards_does_not_hide_the_others(cli, fit):
    Path("set").mkdir()
    for number in range(25):
        Path(f"set/{number}.jsonl").write_text(json.dumps({"body": f"The text of shard {number}."}))
    Path("set/9.jsonl").write_text('{"body": "Some text."}\noops')
    said = cli("prepare", *fit[1:], "--data.corpus", "set").err
    assert (said.count("the text is taken from body"), said.count("line 2: skipped")) == (5, 1)
    assert "... and 20 more" in said


@quick
def test_predict_reads_no_more_of_the_corpus_than_its_tokenizer_needs(cli, fit, tokenised):  # noqa: F811
    cli("predict", *fit[1:])
    assert not tokenised
    (trained,) = (path for path in Path("cache").glob("*/tokenizers/*") if path.is_dir())
    assert cli("predict", *fit[1:], "--data.tokenizer", trained, "--data.corpus", "absent", "--data.prompt", "red").out


@quick
def test_what_a_killed_process_was_writing_is_removed(tmp_path):
    abandoned, busy = tmp_path / ".a.partial", tmp_path / ".b.partial"
    abandoned.touch()
    busy.touch()
    os.utime(abandoned, (0, 0))
    with entries.new_entry(tmp_path / "entry", {}):
        assert (abandoned.exists(), busy.exists()) == (False, True)


@quick
def test_parts_run_one_at_a_time_and_leave_fit_nothing_to_do(cli, fit, tokenised, monkeypatch):  # noqa: F811
    fit = [*fit, "--data.total_steps", 2]
    cli(*fit, "--run_dir", "alone")
    everything = sorted(tokenised)
    shutil.rmtree("cache")
    tokenised.clear()
    for done, number in enumerate([3, 1, 2], start=1):
        said = cli("prepare", *fit[1:], "--part", f"{number}/3").err
        assert ("left for the others" in said, "topics;" in said) == (done < 3, done == 3)
        assert abs(len(tokenised) - len(everything) * done / 3) < 1
    monkeypatch.setattr(workshop.Workshop, "working", None)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    cli(*fit, "--run_dir", "shared")
    assert sorted(tokenised) == everything
    assert same_weights("alone", "shared")


@quick
def test_a_task_reads_what_no_other_has_begun_and_waits_for_the_rest(library, monkeypatch):
    read, original = [], survey.read_pieces
    monkeypatch.setattr(survey, "read_pieces", lambda path, *rest: read.append(path.stem) or original(path, *rest))
    cache = Corpus(write("other.jsonl", ["text"]), HOLDOUT).cache
    lock = workshop.Workshop(library, cache).lock("reading", 2, 3)
    assert lock.acquire()

    def task():
        with parts.taking(parts.Part(1, 3)):
            Corpus(library, HOLDOUT)

    (waiting := threading.Thread(target=task)).start()
    wait_for(lambda: len(read) == 3, str)
    survey.survey(library / "sums.jsonl", Fields(), cache, lambda size: None)
    assert waiting.is_alive()
    lock.release()
    waiting.join()
    assert read == ["other", "prose", "code", "sums"]


@quick
@pytest.mark.parametrize(
    ("ids", "step", "expected"),
    [
        ([0, 1], 1, ["1/2", "2/2"]),
        ([1, 2], 1, ["1/2", "2/2"]),
        ([3, 7], 4, ["1/2", "2/2"]),
        ([0, 1, 5], 1, ["1/1"] * 3),
    ],
)
def test_an_arrays_tasks_cover_the_work_however_they_are_numbered(monkeypatch, ids, step, expected):
    for name, value in {"COUNT": len(ids), "MIN": ids[0], "MAX": ids[-1], "STEP": step}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert [monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(n)) or str(parts.chosen(None)) for n in ids] == expected


@quick
@pytest.mark.parametrize("flag", ["0/2", "3/2", "2", ""])
def test_a_part_that_is_none_is_refused(flag):
    with pytest.raises(UserError, match="from 1/N to N/N"):
        parts.chosen(flag)


@pytest.mark.skipif(bool(cluster.MISSING), reason=f"{cluster.MISSING} is not installed; see the README")
def test_an_array_prepares_a_corpus(cli, fit):
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with cluster.two_nodes() as logs:
        slurm(
            "sbatch", "--array", "1-2", "--output", "task-%a.out", "--wrap", f"selftaught prepare {' '.join(fit[1:])}"
        )
        wait_for(lambda: not slurm("squeue", "-h"), logs)
    first, second = (Path(f"task-{number}.out").read_text() for number in (1, 2))
    assert "Tokenising 2 of 3 shards" in first
    assert "Tokenising 1 of 3 shards" in second
    assert "3 topics;" in first + second
    assert "Tokenising" not in cli(*fit, "--trainer.max_steps", 1).err
