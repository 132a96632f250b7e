"""Files as people save them."""

import codecs
import gzip
import json
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftaught import UserError
from selftaught.files import records
from selftaught.files.text import BinaryFileError
from selftaught.files.yaml_files import read_yaml
from selftaught.language import documents

pytestmark = pytest.mark.quick
ENCODINGS = {
    "utf-8": str.encode,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}
LAYOUTS = {
    "lines": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "escaped, unended": lambda rows: "\n".join(json.dumps(row) for row in rows),
    "blank lines": lambda rows: "\n \n" + "\n\n\t\n".join(json.dumps(row) for row in rows) + "\n\n",
    "array": lambda rows: json.dumps(rows, ensure_ascii=False),
    "indented array": lambda rows: json.dumps(rows, indent=2) + "\n",
    "array in lines": lambda rows: "[" + ",\n".join(json.dumps(row) for row in rows) + "]",
    "indented objects": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
}


PROSE = {
    "English": "“It’s no use,” she said — and he didn’t answer.\n",  # noqa: RUF001
    "Spanish": "¿Dónde está el niño? Salió por la mañana y aún no ha vuelto.\n",
    "French": "L’été dernier, nous étions à la campagne, près du château de ma sœur.\n",  # noqa: RUF001
    "German": "Die Bäume vor der Tür sind größer, als ich sie in Erinnerung hätte.\n",
    "Portuguese": "Não há razão para preocupação: as crianças já estão em casa.\n",
}


def read(name, content, notes=None):
    """The file's documents, and its broken lines."""
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    texts, broken = [], []
    for piece in documents.read_pieces(Path(name), broken.append, (notes if notes is not None else []).append):
        texts += [""] * piece.first
        texts[-1] += piece.text
    return texts, broken


@given(
    texts=st.lists(st.text(min_size=1).filter(str.strip), max_size=5),
    layout=st.sampled_from(sorted(LAYOUTS)),
    encoding=st.sampled_from(sorted(ENCODINGS)),
    line_end=st.sampled_from(["\n", "\r\n"]),
    chunk=st.sampled_from([7, 2**20]),
)
def test_every_way_of_saving_records_reads_alike(texts, layout, encoding, line_end, chunk, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    saved = LAYOUTS[layout]([{"text": text, "n": 12345} for text in texts]).replace("\n", line_end)
    assert read("a.jsonl", ENCODINGS[encoding](saved)) == (texts, [])


@pytest.mark.parametrize("encode", [*ENCODINGS.values(), lambda text: text.encode("utf-16-le")])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_text_reads_alike(encode, line_end):
    text = "def año():\n\n\treturn '日本 🙂'\n"
    assert read("a.py", encode(text.replace("\n", line_end))) == ([text], [])


@given(st.binary(max_size=200), st.sampled_from(["", "[", '[{"text": "a"},', "{\n"]))
def test_no_bytes_crash_the_reader(content, opening):
    try:
        texts, _ = read("a.jsonl", opening.encode() + content)
    except UserError:
        return
    assert all(text.encode().strip() for text in texts)


def test_the_originals_record_forms():
    forms = [
        ({"text": "t", "content": "c", "source": "s"}, "t"),
        ({"content": "c", "instruction": "i", "output": "o"}, "c"),
        ({"instruction": "i", "input": "n", "output": "o"}, "i\nn\no"),
        ({"instruction": "i", "output": "o", "lang": "py"}, "i\n\no"),
        ({"question": "q", "score": 3, "answer": "a"}, "q a"),
        ("bare", "bare"),
        ({"id": "7", "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}, "q\na"),
    ]
    assert read("a.jsonl", LAYOUTS["lines"]([form for form, _ in forms])) == ([text for _, text in forms], [])


def test_metadata_is_not_taken_for_text_that_lies_deeper():
    texts, broken = read(
        "a.jsonl", '{"title": "T", "paragraphs": ["the real text"]}\n{"body": "the text", "tags": ["x"]}'
    )
    assert (texts, [each.line for each in broken]) == (["the text"], [1])


def test_an_object_over_several_lines():
    assert read("a.json", '{"text": "a",\n "id": "x"}') == (["a"], [])


def test_broken_lines_are_named_and_cost_nothing_else():
    lines = [b"[1, 2]", b'{"text": "a"}', b'{"text": "cut', b"", b"42", b'{"text": "\xe9"}', b'{"text": "\\ud800"}']
    lines += [b'{"text": null, "source": "s"}', b'{"text": "", "source": "s"}', b"[" * 100_000, b'{"text": "b"}']
    texts, broken = read("a.jsonl", b"\n".join(lines))
    assert texts == ["a", "b"]
    assert [each.line for each in broken] == [1, 3, 5, 6, 7, 8, 10]


@pytest.mark.parametrize("first", ["[oops", "{", '["a", "b"', "not json"])
def test_a_broken_first_line_does_not_cost_the_file(first):
    texts, broken = read("a.jsonl", first + '\n{"text": "a"}\n{"text": "b"}\n')
    assert (texts, [each.line for each in broken]) == (["a", "b"], [1])


def test_a_broken_record_in_an_array_is_named():
    texts, broken = read("a.json", '[\n{"text": "a"},\n{"text": oops},\n{"text": "b"}\n]')
    assert (texts, [each.line for each in broken]) == (["a", "b"], [3])


def test_an_array_cut_short_is_reported():
    texts, broken = read("a.json", '[{"text": "a"},\n{"text": "b"},\n')
    assert texts == ["a", "b"]
    assert "not closed" in broken[0].reason


def test_an_undecodable_line_of_text_is_named_and_left_out():
    texts, broken = read("a.txt", b"one\n" * 30_000 + b"caf\xe9\nlast")
    assert texts == ["one\n" * 30_000 + "last"]
    assert [each.line for each in broken] == [30_001]


@pytest.mark.parametrize("language", PROSE)
@pytest.mark.parametrize(("plain_lines", "copies"), [(0, 1), (0, 500), (100_000, 1)], ids=["short", "long", "late"])
@pytest.mark.parametrize("layout", ["text", "lines", "array"])
def test_windows_1252_prose_reads_whole_and_is_reported(language, plain_lines, copies, layout):
    text, notes = "Nothing but plain letters.\n" * plain_lines + PROSE[language] * copies, []
    name, saved = ("a.txt", text) if layout == "text" else ("a.json", LAYOUTS[layout]([{"text": text}]))
    assert read(name, saved.replace("\n", "\r\n").encode("cp1252"), notes) == ([text], [])
    assert notes == [f"{name}: not UTF-8, so read as Windows-1252; if that is wrong, save it as UTF-8"]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-be", "utf-32-le"])
def test_other_encodings_without_a_mark_are_read_and_reported(encoding):
    text, notes = PROSE["Spanish"] * 5, []
    assert read("a.txt", text.encode(encoding), notes) == ([text], [])
    assert len(notes) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_damaged_line_after_a_byte_order_mark_costs_only_itself(encoding):
    text, notes = PROSE["Spanish"] * 5, []
    texts, broken = read("a.txt", f"cut \ud83d\n{text}".encode(encoding, "surrogatepass"), notes)
    assert (texts, [each.line for each in broken], notes) == ([text], [1], [])


def test_a_stretch_of_garbage_costs_only_its_lines():
    lines = b'{"text": "plain"}\n' * 1000
    texts, broken = read("a.jsonl", lines + random.Random(0).randbytes(3000) + b"\n" + lines)
    assert texts == ["plain"] * 2000
    assert broken[0].line == 1001


def test_another_code_page_is_read_when_it_is_plain_to_see():
    text, notes = "Счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива.\n", []
    assert read("a.txt", gzip.compress(text.encode("cp1251")), notes) == ([text], [])
    assert "Windows-1251" in notes[0]


@pytest.mark.parametrize(
    ("sound", "damage"), [(PROSE["Spanish"], b"\xe9"), (PROSE["English"], b"\xc3"), ("plain\n", b"\xff\xfe")]
)
def test_damaged_utf_8_is_not_taken_for_a_code_page(sound, damage):
    notes = []
    texts, broken = read("a.txt", (b"a " + damage + b" b\n" + sound.encode()) * 3, notes)
    assert (texts, [each.line for each in broken], notes) == ([sound * 3], [1, 3, 5], [])


def test_utf_8_that_follows_windows_1252_is_not_garbled():
    early = PROSE["German"].encode("cp1252") + b"plain\n" * 400_000
    texts, broken = read("a.txt", early + PROSE["German"].encode())
    assert texts[0].endswith(PROSE["German"])
    assert [each.line for each in broken] == [1]


@pytest.mark.parametrize("text", ["\x1b[31mred\x1b[0m\n" * 50, "a ~{<:Ky2;S{#,~} b\n"])
def test_ascii_that_looks_like_something_else(text):
    assert read("a.txt", text) == ([text], [])


def test_configs_and_records_in_windows_1252_are_read_with_a_warning(caplog):
    content = {"prompt": PROSE["Spanish"]}
    Path("a.json").write_bytes(json.dumps(content, ensure_ascii=False).encode("cp1252"))
    assert read_yaml(Path("a.json")) == records.read_json(Path("a.json")) == content
    assert list(records.read_records(Path("a.json"))) == [(1, content)]
    assert caplog.text.count("a.json: not UTF-8, so read as Windows-1252") == 3


def test_numbers_in_an_array_keep_their_values():
    Path("a.json").write_text(f"[{10**30},\n0.1,\nNaN,\n1e400]")
    found = [(line, repr(value)) for line, value in records.read_records(Path("a.json"))]
    assert found == [(1, str(10**30)), (2, "0.1"), (3, "nan"), (4, "inf")]


def test_an_overlong_record_is_refused_by_line(monkeypatch):
    monkeypatch.setattr(records, "RECORD_LIMIT", 50)
    texts, broken = read("a.jsonl", LAYOUTS["lines"]([{"text": "x" * 200}, {"text": "a"}]))
    assert (texts, [each.line for each in broken]) == (["a"], [1])


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_long_document_comes_in_bounded_pieces(name):
    text = "a line of text\n" * 20_000 + "x" * 300_000
    assert read(name, text if name == "a.txt" else json.dumps({"text": text})) == ([text], [])
    pieces = list(documents.read_pieces(Path(name)))
    assert max(len(piece.text) for piece in pieces) <= 2 * documents.PIECE_CHARACTERS
    assert [piece.last for piece in pieces] == [False] * (len(pieces) - 1) + [True]


@pytest.mark.parametrize(
    "content",
    [random.Random(0).randbytes(3000), bytes(100), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\0\1\2\3", b"%PDF-1.4\n"],
)
def test_binary_files_are_recognised(content):
    with pytest.raises(BinaryFileError):
        read("a.txt", content)


def test_parquet():
    pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2, 3], "content": ["a", None, "c"]}), "made.parquet")
    texts, broken = read("a.parquet", Path("made.parquet").read_bytes())
    assert (texts, [each.line for each in broken]) == (["a", "c"], [2])


@pytest.mark.parametrize(
    ("name", "content"), [("a.parquet", b"PAR1 no"), ("a.jsonl.gz", gzip.compress(b"{}" * 99, mtime=0)[:-9])]
)
def test_a_damaged_container_is_an_error(name, content):
    with pytest.raises(UserError, match=name):
        read(name, content)
