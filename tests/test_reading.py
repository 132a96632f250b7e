"""Prompts from files, data sets, lists and functions."""

import csv
import gzip
import itertools
import json
import random
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from selftaught import UserError
from selftaught.files.delimited import read_delimited
from selftaught.reasoning.prompts import sources
from selftaught.reasoning.prompts.prompt import Prompt
from selftaught.reasoning.prompts.reading import digest_of, read_prompts

pytestmark = pytest.mark.quick
PLAIN = [
    {"prompt": 'Say "año", then\n2, 3; 4: ', "answer": "007"},
    {"prompt": "A thousand?", "answer": "1,000"},
    {"prompt": "Sodium?", "answer": "NA"},
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It's 2+2?\n"}]
VERL = [
    {
        "prompt": CHAT,
        "data_source": "sums",
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "extra_info": {"index": index},
    }
    for index in (7, 0)
]


@pytest.fixture(autouse=True)
def heard(caplog, monkeypatch):
    """The command line keeps our logger to itself."""
    monkeypatch.setattr("logging.Logger.callHandlers", lambda self, record: caplog.handler.handle(record))
    monkeypatch.setattr(sys, "path", list(sys.path))


def read(source, count=None, seed=0):
    return read_prompts(source, "prompts", seed, count)


def written(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def save(name, records, cell=json.dumps, **dialect):
    path = Path(name.removesuffix(".gz"))
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding=dialect.pop("encoding", "utf-8")) as file:
            writer = csv.writer(file, **{"delimiter": "\t" if path.suffix == ".tsv" else ","} | dialect)
            writer.writerow(records[0])
            writer.writerows([v if isinstance(v, str) else cell(v) for v in each.values()] for each in records)
    else:
        path.write_text(
            json.dumps(records, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, records))
        )
    return written(name, gzip.compress(path.read_bytes())) if name.endswith(".gz") else name


@pytest.mark.parametrize("packed", ["", ".gz"])
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_every_format_gives_the_same_prompts_and_digest(suffix, packed):
    plain, verl = read(save(f"a.{suffix}{packed}", PLAIN)), read(Path(save(f"b.{suffix}{packed}", VERL)))
    assert plain == [Prompt(str(n), each["prompt"], {"answer": each["answer"]}) for n, each in enumerate(PLAIN, 1)]
    assert [(each.id, each.prompt) for each in verl] == [("7", CHAT), ("0", CHAT)]
    assert verl[0].columns == {name: value for name, value in VERL[0].items() if name != "prompt"}
    assert digest_of(plain) == digest_of(read(PLAIN)) != digest_of(verl) == digest_of(read(VERL))


def test_the_digest_goes_by_content():
    records = [{"id": 5, "prompt": "a", "answer": 4}, {"id": 6, "prompt": "b", "answer": 0}]
    digest = digest_of(read(records))
    assert digest == digest_of(read(save("a.csv", records)))
    assert digest == digest_of(read([dict(reversed(each.items())) for each in records]))
    changed = [records[::-1], *([records[0], records[1] | {key: "x"}] for key in ("id", "prompt", "answer", "more"))]
    assert len({digest, *(digest_of(read(each)) for each in changed)}) == 6
    odd = [[{"prompt": "a", "tags": {"x", "y"}, "array": np.arange(2), "thing": object()}] for _ in range(2)]
    assert digest_of(read(odd[0])) == digest_of(read(odd[1]))


@pytest.mark.parametrize(
    "dialect", [{"delimiter": ";", "encoding": "utf-8-sig"}, {"delimiter": "\t", "encoding": "utf-16"}, {"quoting": 1}]
)
def test_cells_stay_text_as_spreadsheets_save_them(dialect):
    assert read(save("a.csv", PLAIN, **dialect)) == read(PLAIN)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("sep=;\nprompt;answer\nA, B;007\n", ""),
        ("Prompt;ANSWER\nA, B;007\n", "read in small letters"),
        ('prompt, answer\n"A, B", 007\n', ""),
        ('prompt,answer,,\n,,,\n"A, B","=""007""",,\n\n', ""),
        ('My prompts,\n\nprompt,answer\n"A, B",007\n', "the header is line 3"),
        (',prompt,answer\n0,"A, B",007\n', "the first column has no name"),
        ('prompt,answer\n"A, B",007\n\ufeffprompt,answer\n', "line 3: the header comes again"),
    ],
)
def test_what_surrounds_a_table(content, warning, caplog):
    assert read(written("a.csv", content)) == [Prompt("1", "A, B", {"answer": "007"})]
    assert warning in caplog.text
    assert bool(warning) == bool(caplog.text)


@given(
    st.lists(st.tuples(*[st.text(' a",;\t|\né0', min_size=1).filter(str.strip)] * 2), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
)
def test_any_table_comes_back(rows, delimiter):
    records = [{"prompt": prompt, "answer": answer} for prompt, answer in rows]
    path = Path(save("a.csv", records, delimiter=delimiter))
    assert [each.value for each in read_delimited(path, "prompt")] == records


@pytest.mark.parametrize("cell", [repr, lambda value: str(np.array(value)) if isinstance(value, list) else repr(value)])
def test_messages_as_pandas_writes_them(cell):
    assert read(save("a.csv", VERL, cell)) == read(VERL)


def test_text_parts_and_the_nulls_of_parquet():
    parts = [{"type": "text", "text": "2+"}, {"type": "text", "text": "2?"}]
    records = [{"prompt": [{"role": "user", "content": parts, "name": name}]} for name in (None, "Ann")]
    first, second = read(save("a.parquet", records))
    assert first.prompt == [{"role": "user", "content": "2+2?"}]
    assert second.prompt == [{"role": "user", "content": "2+2?", "name": "Ann"}]


def test_ids_are_the_records_own_only_where_distinct(caplog):
    assert [each.id for each in read([{"prompt": "a", "id": "x"}, {"prompt": "a", "id": 0}])] == ["x", "0"]
    assert not caplog.text
    assert [each.id for each in read([{"prompt": "a", "id": 7}, {"prompt": "b", "id": "7"}])] == ["1", "2"]
    assert "record 1: its id is missing or comes again" in caplog.text


@pytest.mark.parametrize(
    ("records", "warning"),
    [
        ([{"prompt": "a", "answer": 1}, {"prompt": "b"}, {"prompt": "c"}], "line 2 and 1 more: there is no answer"),
        ([{"prompt": "a"}, {"prompt": CHAT}], "line 2: text and messages are mixed"),
        ([{"prompt": json.dumps(CHAT)}], "line 1: the prompt looks like messages"),
        ([{"prompt": [{"role": "human", "content": "a"}]}], "the role 'human'"),
        ([{"prompt": [*CHAT, {"role": "assistant", "content": "It is"}], "answer": "4"}], "will go on from it"),
    ],
)
def test_what_is_reported(records, warning, caplog):
    prompts = read(save("a.jsonl", records))
    assert len(prompts) == len(records)
    assert len({tuple(each.columns) for each in prompts}) == 1
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"question": "a", "answer": 1}', "line 1: .* only: question, answer. If `question` is the prompt"),
        ("a.jsonl", json.dumps({"messages": CHAT}), "`messages` may hold the answer"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n{"prompt": " "}\n{"text": 1}', "(?s)line 3: .*line 4: .*line 5: "),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b", "x": 1, "x": 2}', "line 2: the key x is a duplicate"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b", "prompt": "c"}]', "line 2: the key prompt is a duplicate"),
        ("a.json", '[{"prompt": "a"},\n', "cut short"),
        ("a.json", '{"prompt": ["a", "b"]}', "must be text or a list of messages"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "surrogate"),
        ("a.jsonl", "\n", "holds no prompts"),
        ("a.csv", "", "holds no prompts"),
        ("a.csv", "Problem;answer\na;b\n", "only: Problem, answer. If `Problem`"),
        ("a.csv", "question,kind\na,prompt\nb,c\n", "only: question, kind"),
        ("a.csv", "prompt,answer\na,1,000\n", "line 2: 3 cells under a header of 2. Put a cell"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nc\n', "line 4: 1 cells"),
        ("a.csv", "prompt\n2+2,4\n", "line 2: 2 cells"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: unexpected end"),
        ("a.csv", "prompt,answer,answer\na,1,2\n", "line 1: the column answer is a duplicate"),
        ("a.csv", "prompt,\na,1\n", "line 2: column 2 has no name"),
        ("a.csv", "prompt,answer\n,1\n", "line 2: the prompt is empty"),
        ("a.csv", "prompt\n[{'role': 'user'\n", "line 2: the cell .* is neither JSON nor"),
        ("a.parquet", "prompt\na\n", "as parquet"),
        ("a.txt", "a\nb\n", "must end in .jsonl"),
    ],
)
def test_a_bad_file_is_refused_by_line(name, content, message):
    with pytest.raises(UserError, match=message):
        read(written(name, content))


def failing():
    yield "a"
    raise KeyError("level")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("my_promts.jsonl", "no such file. Did you mean my_prompts.jsonl"),
        (".", "is a folder"),
        ("test_reading.failng", "has no failng. Did you mean failing"),
        (failing, r"raised KeyError: 'level' \(at .*test_reading.py, line \d+"),
        (lambda level: [], "without arguments.*'level'"),
        (lambda: None, "returned is of the type NoneType"),
        (lambda: "a", "returns one prompt"),
        (lambda: map(str, itertools.count()), "has not ended after 50 prompts. Set a count"),
        (CHAT, "the messages of one prompt"),
        ({"prompt": ["a"]}, "Give a list"),
        ({"a", "b"}, "is a set"),
        (["a.jsonl", "b.jsonl"], "a list of files"),
        ([("2+2?", "4")], "record 1: .* must be text or a list of messages"),
        ([CHAT[:1]], "the prompt is empty"),
        ([[{"from": "human", "value": "a"}]], "needs a role and a content, and one has: from, value"),
        ([[{"role": "user", "content": [{"type": "image"}]}]], "only text"),
        ([{"prompt": [*CHAT, {"role": "assistant", "content": "It is 4."}], "answer": 4}], "gives the answer away"),
    ],
)
def test_a_bad_source_is_refused(source, message, monkeypatch):
    monkeypatch.setattr(sources, "ENDLESS_RECORDS", 50)
    written("my_prompts.jsonl", "")
    with pytest.raises(UserError, match=message):
        read(source)


def draw():
    return {"prompt": f"{random.random()} {np.random.rand()} {torch.rand(1).item()}"}


def endless():
    record = {"numbers": []}
    while True:
        record.update(draw())
        record["numbers"].append(1)
        yield record


def test_a_function_is_seeded_and_leaves_the_generators_alone():
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first = read(endless, 3)
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert [len(each.columns["numbers"]) for each in first] == [1, 2, 3]
    draw()
    assert first == read("test_reading.endless", 3)
    texts = [each.prompt for each in first]
    assert texts == [each.prompt for each in read(draw, 3)] == [each.prompt for each in read(f"{__file__}:draw", 3)]
    assert not {*" ".join(texts).split()} & {*read(draw, 1, seed=1)[0].prompt.split()}


def test_count_takes_the_first_and_reads_no_further(caplog):
    assert read(written("a.jsonl", '"a"\n"b"\n{'), 2) == read(["a", "b"], 3)
    assert "holds 2 prompts, which is fewer than the count of 3" in caplog.text


@pytest.mark.slow
def test_data_sets_and_frames():
    import datasets

    whole = datasets.Dataset.from_list(VERL)
    for source in (whole, whole.to_iterable_dataset(), whole.to_pandas(), whole.data.table, lambda: whole):
        assert read(source) == read(VERL)
    assert digest_of(read(whole.with_format("numpy"))) == digest_of(read(VERL))
    for source in (datasets.DatasetDict(train=whole), lambda: datasets.DatasetDict(train=whole)):
        with pytest.raises(UserError, match="one of its splits: train"):
            read(source)
