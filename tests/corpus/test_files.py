"""These tests cover data files, as people save them and as they break."""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import json
import lzma
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deepspeed_alst.corpus import files
from tests.corpus.rows import CHAT, ROWS, everything, labelled, lines

LINES = lines(*ROWS)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def spreadsheet(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


CELLS = [["Text", "note"], *([row["text"], ""] for row in ROWS), ["", ""]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", LINES.encode("utf-8-sig")),
        ("utf16.jsonl", LINES.encode("utf-16")),
        ("big-endian.jsonl", codecs.BOM_UTF16_BE + LINES.encode("utf-16-be")),
        ("CRLF.JSONL", "\r\n  \r\n" + LINES.replace("\n", "\r\n\r\n")),
        ("no [newline].json", LINES.rstrip("\n")),
        ("a.jsonl.gz", gzip.compress(LINES.encode("utf-8-sig"))),
        ("a.jsonl.bz2", bz2.compress(LINES.encode())),
        ("a.jsonl.xz", lzma.compress(LINES.encode())),
        ("a.jsonl.zst", zstd(LINES.encode())),
        ("array.json", json.dumps(ROWS)),
        ("indented.json", json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16")),
        ("array.jsonl.gz", gzip.compress(json.dumps(ROWS, indent=1).encode())),
        ("jq.json", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("excel.csv", spreadsheet(CELLS).encode("utf-8-sig")),
        ("europe.csv", "sep=;\r\n" + spreadsheet(CELLS, delimiter=";")),
        ("unicode.tsv", spreadsheet(CELLS, delimiter="\t").encode("utf-16")),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_files_as_people_save_them(read, encoder, name, content):
    batch = everything(read(name, content))
    assert batch == everything(read("clean.jsonl", LINES))
    assert encoder.tokenizer.decode(batch["input_ids"]) == "".join(row["text"] + "<|im_end|>" for row in ROWS)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_xml_in_utf16_needs_no_byte_order_mark(read, encoding):
    text = '<?xml version="1.0" encoding="UTF-16"?><name>Zoë</name>'
    assert everything(read("a.xml", text.encode(encoding))) == everything(read("b.xml", text))


def test_an_array_may_be_cut_anywhere_by_the_buffer(tmp_path):
    rows = [{"text": '"\\ ],🙂' * n, "n": [-1.5e3, True, None][: n % 4]} for n in range(40)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    expected = list(files.read_records(tmp_path / "a.json"))
    assert [json.loads(record.value) for record in expected] == rows
    for size in range(2, 30):
        with mock.patch.object(files, "_READ_SIZE", size):
            assert list(files.read_records(tmp_path / "a.json")) == expected


def test_cells_stay_text(read):
    texts = ["NA", "007", "1e3", "true", "null", " padded ", 'say "hi", twice']
    expected = everything(read("a.jsonl", lines(*({"text": text} for text in texts))))
    assert everything(read("a.csv", spreadsheet([["text"], *zip(texts, strict=True)]))) == expected
    nested = spreadsheet([["messages"], [json.dumps(CHAT)]])
    assert everything(read("chat.csv", nested)) == everything(read("chat.jsonl", lines({"messages": CHAT})))


def test_parquet_and_folders_of_text(read, tmp_path):
    expected = everything(read("clean.jsonl", LINES))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows [1].parquet")
    assert everything(read("rows [1].parquet", None)) == expected
    (tmp_path / "texts/deep").mkdir(parents=True)
    (tmp_path / "texts/a.txt").write_bytes(ROWS[0]["text"].replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "texts/deep/b.py").write_text(ROWS[1]["text"])
    (tmp_path / "texts/.DS_Store").write_bytes(b"\0\xff")
    assert everything(read("texts", None)) == expected


def test_long_documents_are_split_and_every_label_is_kept(read):
    documents = [list(range(100, 125)), [1, 2, 3], [4], [5, 6, 7, 8, 9, 10]]
    corpus = read("a.jsonl", "\n".join(json.dumps({"input_ids": ids}) for ids in documents), max_length=10)
    assert sorted(labelled(corpus)) == sorted(token for ids in documents for token in ids[1:])
    assert [corpus.batch([row])["input_ids"].shape[1] for row in range(len(corpus))] == [10, 10, 10, 6]
    assert "so split: 1." in corpus.describe() and "so left out: 1." in corpus.describe()
    order = list(itertools.islice(corpus.order(0, 0), 12))
    assert all(sorted(order[start : start + 4]) == [0, 1, 2, 3] for start in (0, 4, 8))
    assert list(itertools.islice(corpus.order(0, 5), 7)) == order[5:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + "\n{oops\n", r"a\.jsonl, line 4: .*one JSON object"),
        ("a.jsonl", LINES + '{"txt": "x"}', r"a\.jsonl, line 3: .*found txt"),
        ("a.jsonl", '{"text": 5}', r"line 1: .*text \(int\)"),
        ("a.jsonl", '{"input_ids": [1, 49152]}', "line 1: 49152 is not a token id"),
        ("a.jsonl", json.dumps({"messages": CHAT[:1]}), "line 1: there is no assistant turn"),
        ("a.jsonl", LINES + '{"text": "\\ud83d!"}', r"line 3: \\ud83d is a lone surrogate"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 101 + "]" * 101 + "}", "line 1: .* more than 100 deep"),
        ("a.jsonl", LINES + '{"a": ' * 10**6, "line 3: .* more than 100 deep"),
        ("a.json", "[\n" + "[" * 10**6, "line 2: .* more than 100 deep"),
        ("a.json", json.dumps(ROWS, indent=1)[:-9], r"a\.json, line 6: .*Is the file whole"),
        ("a.json", '[\n{"text": "a"},\n{"text": a}' + " " * 99, r"line 3: .*Repair the JSON"),
        ("a.json", '[\n{"text": "a"},\n{"txt": "a"}]', r"line 3: .*found txt"),
        ("a.csv", 'text\n"a\nb"\nc,d\n', "line 4: 2 cells stand under 1 names"),
        ("a.csv", 'text\nfine\n"open\nfor ever', "line 3: .*Quote a cell"),
        ("a.csv", "text,TEXT\na,b", "two columns are named text"),
        ("a.csv", "text\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.jsonl", LINES.encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.txt", "fine".encode("utf-32"), "line 1: this is not UTF-8"),
        ("a.zip", b"PK", "Unpack it"),
        ("a.txt", b"fine\ncaf\xe9\n", r"a\.txt, line 2: this is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"abc\n" * 999)[:-9], "Is the file whole"),
        ("a.txt.zst", b"not zstandard", "Is the file whole"),
        ("a.txt.zst", zstd(bytes(range(32, 127)) * 9999)[:-9], "Is the file whole"),
        ("a.parquet", "nonsense", "Is the file whole"),
        ("a.txt", "", "nothing to predict"),
        ("a.txt", None, "does not exist"),
    ],
    ids=lambda value: "",
)
def test_bad_data_is_reported_with_its_place(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_row_past_the_limit_is_refused_before_it_is_read_whole(read, name):
    rows = [{"text": "short"}, {"text": "x" * 300_000}]
    content = lines(*rows) if name == "a.jsonl" else "[" + ",\n".join(map(json.dumps, rows)) + "]"
    with mock.patch.object(files, "LONGEST_ROW", 1000), pytest.raises(ValueError, match=r"line 2: this row has over"):
        read(name, content)


def test_bad_rows_are_counted_and_skipped(read):
    bad = "{oops\n" + '{"text": "\\udc00"}\n' + lines({"text": "x" * 2000})
    with pytest.raises(ValueError, match=r"line 2: .*--skip-bad-rows"):
        read("a.jsonl", lines(ROWS[0]) + bad * 4 + lines(ROWS[1]))
    with mock.patch.object(files, "LONGEST_ROW", 1000):
        corpus = read("a.jsonl", skip_bad_rows=True)
    assert everything(corpus) == everything(read("clean.jsonl", lines(*ROWS)))
    assert "Bad rows skipped: 12." in corpus.describe() and "a.jsonl, line 11: " in corpus.describe()


@pytest.mark.parametrize("title", ["Export of 3 May", "Export of 3 May,", "Export,,"])
@pytest.mark.parametrize("table", ["text\nA cat.", "id,text\n1,A cat."])
def test_a_title_above_the_header_is_named(read, title, table):
    with pytest.raises(ValueError, match="line 1 was read as the header"):
        read("a.csv", f"{title}\n{table}\n")
