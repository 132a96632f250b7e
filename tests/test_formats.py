"""The same documents in every format, and the fields that their text and topics come from."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftaught import UserError
from selftaught.language import documents
from selftaught.language.reading.fields import Fields, reach

pytestmark = pytest.mark.quick
PACKERS = {
    "gz": gzip.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "xz": lzma.compress,
    "bz2": bz2.compress,
}
TEXTS = ['Said "año", then; left.\nAgain.', "A second one, here.", "日本語の文。"]
ABOUT = {"url": "https://example.org/a?b=c", "digest": "sha1:3I42H3S6NNFQ2MSVX7XZKYAYSCX5QBYJ", "crawl": "CC-2023-06"}
PROSE, MORE = "The otter swims under the green bank.", "It is cold there."


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def delimited(rows, dialect):
    writer = csv.DictWriter(out := io.StringIO(), list(rows[0]), dialect=dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue().encode()


def columnar(rows, write):
    write(rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


def stream(table, out):
    with pyarrow.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table, 2)


WRITERS = {
    "jsonl": lines,
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "csv": lambda rows: delimited(rows, "excel"),
    "tsv": lambda rows: delimited(rows, "excel-tab"),
    "parquet": lambda rows: columnar(rows, pyarrow.parquet.write_table),
    "arrow": lambda rows: columnar(rows, stream),
    "feather": lambda rows: columnar(rows, pyarrow.feather.write_feather),
}


class Read:
    def __init__(self, name, content, **fields):
        Path(name).write_bytes(content if isinstance(content, bytes) else WRITERS[name.split(".")[1]](content))
        self.broken, notes = [], []
        pieces = list(documents.read_pieces(Path(name), self.broken.append, notes.append, Fields(**fields)))
        self.texts, self.topics, self.splits = (
            [getattr(each, a) for each in pieces] for a in ("text", "topic", "split")
        )
        self.notes = "\n".join(notes)


@pytest.mark.parametrize("packing", [None, *PACKERS])
@pytest.mark.parametrize("form", WRITERS)
def test_every_format_and_compression_reads_alike(form, packing):
    saved = WRITERS[form]([{"id": "7", "text": text, "kind": "k", "split": "dev"} for text in TEXTS])
    if packing:  # in two frames, as parallel compressors write them
        saved = PACKERS[packing](saved[:30]) + PACKERS[packing](saved[30:])
    read = Read(f"a.{form}.{packing}" if packing else f"a.{form}", saved, topic="kind")
    assert (read.texts, read.topics, read.splits) == (TEXTS, ["k"] * 3, ["validation"] * 3)
    assert not read.broken + list(read.notes)


def test_zstd_with_a_long_window_and_a_frame_to_skip():
    skipped = b"\x50\x2a\x4d\x18\1\0\0\0x"
    frame = b"\x28\xb5\x2f\xfd\0" + bytes([(31 - 10) << 3]) + (len(PROSE) << 3 | 1).to_bytes(3, "little")
    assert Read("a.txt.zstd", skipped + frame + PROSE.encode()).texts == [PROSE]


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("fault", ["cut", "second frame", "opening", "empty"])
def test_a_damaged_compressed_file_is_an_error(packing, fault):
    frame = PACKERS[packing](lines({"text": f"{PROSE} {n**7}"} for n in range(99)))
    spoilt = bytes(8) + frame[8:]
    with pytest.raises(UserError, match="damaged"):
        Read(
            f"a.jsonl.{packing}",
            {"cut": frame[:-9], "second frame": frame + b"x" + spoilt, "opening": spoilt, "empty": b""}[fault],
        )


@pytest.mark.parametrize("form", ["arrow", "feather", "parquet"])
@pytest.mark.parametrize("kept", [0, 5, -20])
def test_a_columnar_file_cut_short_is_an_error(form, kept):
    with pytest.raises(UserError, match=f"a.{form}"):
        Read(f"a.{form}", WRITERS[form]([{"text": PROSE}] * 5)[:kept])


def test_archives_and_pointers_are_never_text():
    Path("in.txt").write_text(PROSE * 999)
    with zipfile.ZipFile("a.zip", "w") as zipped, tarfile.open("a.tar.gz", "w:gz") as tarred:
        zipped.write("in.txt")
        tarred.add("in.txt")
    for name in ("a.zip", "a.tar.gz"):
        read = Read(name, Path(name).read_bytes())
        assert (read.texts, read.notes) == ([], f"{name}: skipped, an archive; unpack it to train on its files")
    with pytest.raises(UserError, match="git lfs pull"):
        Read("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


def test_records_are_known_without_a_suffix():
    rows = [{"text": text, **ABOUT} for text in TEXTS]
    assert Read("part-0", lines(rows)).texts == Read("part-1", WRITERS["parquet"](rows)).texts == TEXTS
    assert "holds JSON Lines" in Read("a.txt", lines(rows)).notes


def test_a_tsv_that_quotes_nothing():
    read = Read("a.tsv", b'id\ttext\n1\t"Go," she said.\n2\t"An open quote\n3\tThe end.\n')
    assert read.texts == ['"Go," she said.', '"An open quote', "The end."]


def test_a_table_as_a_spreadsheet_saves_it():
    read = Read("a.csv", f"Export of May\r\nID;Body;Split\r\n1;{PROSE};Test\r\n".encode("utf-8-sig"))
    assert (read.texts, read.splits) == ([PROSE], ["test"])


def test_a_broken_row_costs_only_itself():
    read = Read("a.csv", b'id,text\n1,"a "quote" here"\n2,sound\n3,too,many\n4,last\n')
    assert (read.texts, [each.line for each in read.broken]) == (["sound", "last"], [2, 4])


@pytest.mark.parametrize("fields", [{}, {"text": "text"}])
def test_only_the_columns_needed_are_read(fields):
    bad = pyarrow.array([b"\xff"]).view(pyarrow.string())
    for form in ("parquet", "arrow"):
        assert Read(f"a.{form}", pyarrow.table({"text": [PROSE], "bad": bad}), **fields).texts == [PROSE]


# Fields

KEYS = st.text("ab.", min_size=1, max_size=4)


@given(st.lists(st.tuples(KEYS, st.booleans()), min_size=1, max_size=4))
def test_dots_reach_any_key(steps):
    value = "found"
    for key, as_string in reversed(steps):
        value = json.dumps({key: value, "z": 1}) if as_string else {key: value, "z": 1}
    assert reach(value, ".".join(key for key, _ in steps)) == "found"


@pytest.mark.parametrize("form", ["jsonl", "parquet", "arrow"])
def test_named_fields(form):
    rows = [
        {"text": "no", "doc": {"a.b": PROSE}, "meta": json.dumps({"set": name}), "year": 1999.0, "title": "T"}
        for name in ("Books", None, 7)
    ]
    read = Read(f"a.{form}", rows, text="doc.a.b", topic="meta.set")
    assert (read.texts, read.topics) == ([PROSE] * 2, ["Books", "7"])
    assert read.broken == [(2, "no topic in its field meta.set")]
    read = Read(f"a.{form}", rows, text="title, doc.a.b", topic="year")
    assert (read.texts[0], read.topics[0]) == (f"T\n{PROSE}", "1999")


@pytest.mark.parametrize("form", ["jsonl", "json", "parquet", "arrow"])
@pytest.mark.parametrize(
    ("fields", "meant"),
    [
        ({"text": "raw_contnet"}, "raw_content"),
        ({"text": "url,raw"}, ""),
        ({"topic": "meta.set_nam"}, "meta.set_name"),
        ({"topic": "set_name"}, "meta.set_name"),
    ],
)
def test_a_misspelt_field_lists_those_seen(form, fields, meant):
    with pytest.raises(UserError, match=rf"They have url, raw_content, meta\.set_name\..*{meant}"):
        Read(f"a.{form}", [{"url": "u", "raw_content": PROSE, "meta": {"set_name": "s"}}] * 2, **fields)


def test_a_partition_is_a_topic_field():
    table = pyarrow.table({"text": [PROSE], "source": ["Wikipedia (en)"]})
    pyarrow.parquet.write_to_dataset(table, "set", partition_cols=["source"])
    (path,) = Path("set").glob("*/*")
    assert [each.topic for each in documents.read_pieces(path, fields=Fields(topic="source"))] == ["Wikipedia (en)"]


def test_a_field_may_come_late_but_is_not_sought_for_ever(monkeypatch):
    rows = [{"other": MORE}] * 300 + [{"body": PROSE}]
    assert Read("a.jsonl", rows, text="body").texts == [PROSE]
    monkeypatch.setattr(documents, "SEARCHED_RECORDS", 250)
    with pytest.raises(UserError, match="text_field is 'body'"):
        Read("a.jsonl", rows, text="body")


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_an_optional_field_gives_way_to_the_usual_ones(form):
    fields = {"text": "body", "topic": "kind", "optional": True}
    assert Read(f"a.{form}", [{"text": PROSE}], **fields).texts == [PROSE]
    assert Read(f"a.{form}", [{"text": PROSE, "body": MORE}], **fields).texts == [MORE]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("key", ["raw_content", "Text", "code", "body", "document", "whole_func_string", "inhalt"])
def test_metadata_is_left_out_and_the_guess_is_reported(form, key):
    read = Read(f"a.{form}", [{**ABOUT, key: text} for text in TEXTS])
    assert read.texts == TEXTS
    assert f"taken from {key}, and not from url, digest, crawl" in read.notes


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"id": "a1", "question": PROSE, "answer": "42", "license": "Apache License 2.0"}, f"{PROSE} 42"),
        ({"frage": PROSE, "antwort": MORE}, f"{PROSE} {MORE}"),
        ({"title": MORE, "raw_content": PROSE, "quality_signals": json.dumps({"a": PROSE * 9})}, PROSE),
        ({"problem": PROSE, "proof": MORE}, f"{PROSE} {MORE}"),
        ({"q": "2+2", "a": "4"}, "2+2 4"),
        ({"user": "bob", "tweet": PROSE, "target": "spam"}, PROSE),
        ({"code": "NO", "description": PROSE}, PROSE),
        ({"repo_name": "a/b", "path": "my dir/a b.py", "code": "x=1", "license": "mit"}, "x=1"),
        ({"headline": MORE, "abstract": PROSE * 9, **ABOUT}, PROSE * 9),
        ({"id": "c", "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, "q\na"),
        ({"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}}, "q\na"),
        ({"messages": json.dumps([{"role": "user", "content": "q"}])}, "q"),
        ({"messages": [{"content": [{"type": "image"}, {"type": "text", "text": "q"}]}, {"content": None}]}, "q"),
    ],
)
def test_the_text_of_a_record(record, text):
    assert Read("a.jsonl", [record] * 2).texts == [text] * 2


@pytest.mark.parametrize(
    "record",
    [
        {"html": PROSE, "markdown": PROSE},
        {"prompt": MORE, "chosen": PROSE, "rejected": PROSE},
        {"headline": PROSE, "abstract": PROSE, **ABOUT},
        {"title": MORE, "paragraphs": [PROSE]},
        {"protein": "MKV" * 99, "id": [1]} | {"folded": ["MKV" * 200]},
    ],
)
def test_an_ambiguous_record_is_refused(record):
    with pytest.raises(UserError, match=f"Its records have {', '.join(record)}. Name one with --data.text_field"):
        Read("a.jsonl", [record] * 2)
    read = Read("a.json", [record] * 2)
    assert read.texts == []
    assert "a.json: skipped, it is not clear" in read.notes


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize("record", [ABOUT, {"input_ids": [1, 2]}, {"step": 1, "loss": 0.5, "run": "a1"}])
def test_a_file_without_any_text_is_left_out(form, record):
    read = Read(f"a.{form}", [record] * 2)
    assert read.texts == []
    assert f"skipped, no field holds text. Its records have {', '.join(record)}." in read.notes
    assert "skipped, text_field is 'body'" in Read(f"a.{form}", [record] * 2, text="body").notes


def test_a_list_of_names_beside_the_records_is_left_out():
    assert "a.json: skipped, topic_field is 'lang'" in Read("a.json", ["MIT", "ISC"], topic="lang").notes


def test_an_object_for_the_text_names_what_is_in_it():
    assert Read("a.jsonl", [{"doc": {"body": PROSE}}], text="doc").broken[0].reason.endswith("which has doc.body")


@pytest.mark.parametrize("size", [30, 2**16])
def test_stories_end_at_their_separator(monkeypatch, size):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", size)
    stories = ["a", "b", "c <|endoftext|>", *["d e"] * 20]
    saved = "".join(f"{story}\n<|endoftext|>\n" for story in stories).encode()
    assert [text.strip() for text in Read("a.txt", saved).texts] == stories
    for whole in (Read("a.py", saved), Read("a.txt", saved, legacy=True)):
        assert "".join(whole.texts) == saved.decode()


def test_a_record_without_the_guessed_field_gives_no_metadata():
    read = Read("a.jsonl", [{"body": PROSE, "title": MORE}] * 3 + [{"title": MORE}, {"body": None, "title": MORE}])
    assert (read.texts, [each.line for each in read.broken]) == ([PROSE] * 3, [4, 5])


def test_the_legacy_rules_join_every_string():
    assert Read("a.jsonl", [{"url": "u", "body": PROSE}], legacy=True).texts == [f"u {PROSE}"]
    assert Read("a.csv", b"text\na\n", legacy=True).texts == ["text\na\n"]
