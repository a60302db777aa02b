"""Every kind of file and shape of row gives the same rows, or a refusal with its line."""

import csv
import gzip
import json

import pyarrow
import pytest
from pyarrow import parquet

from edgeproof.data import files, rows
from edgeproof.data.overlap import check_rows, held_out
from edgeproof.data.rows import read_rows
from edgeproof.errors import InputError

SYSTEM = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": 'Is it "warm",\nin Zürich? 🌞'}
SAY = {"role": "assistant", "content": "Yes; 21°."}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Looks outside."}}


def call(**arguments):
    function = {"name": "weather", "arguments": arguments}
    calls = [{"type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def write(path, records, **options):
    names = list({name: None for record in records for name in record})
    match path.suffix.lower():
        case ".jsonl":
            path.write_text("".join(json.dumps(each) + "\n" for each in records), **options)
        case ".json":
            path.write_text(json.dumps(records, indent=1, ensure_ascii=False), **options)
        case ".parquet":
            columns = {name: [record.get(name) for record in records] for name in names}
            parquet.write_table(pyarrow.table(columns), path)
        case suffix:
            with path.open("w", **options) as file:
                mark = "\t" if suffix == ".tsv" else ","
                writer = csv.DictWriter(file, names, delimiter=mark, lineterminator="\n")
                writer.writeheader()
                for record in records:
                    writer.writerow(
                        {k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()}
                    )
    return path


def one(tmp_path, record):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(record))
    (row,) = read_rows(path)
    return row


def turn(role, value):
    return {"from": role, "value": value}


SHAPES = {
    "messages": {"messages": [SYSTEM, ASK, SAY]},
    "system apart": {"system": SYSTEM["content"], "messages": [ASK, SAY], "id": "7"},
    "expected": {"messages": [SYSTEM, ASK], "expected": SAY["content"]},
    "ShareGPT": {
        "conversations": [
            turn("system", SYSTEM["content"]),
            turn("human", ASK["content"]),
            turn("gpt", SAY["content"]),
        ]
    },
    "Alpaca": {
        "System": SYSTEM["content"],
        "Instruction": ASK["content"],
        "Input": "",
        "Output": SAY["content"],
    },
    "completion": {
        "system": SYSTEM["content"],
        "prompt": ASK["content"],
        "completion": SAY["content"],
    },
    "completion of messages": {"prompt": [SYSTEM, ASK], "completion": [SAY]},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("suffix", [".jsonl", ".JSON", ".csv", ".tsv", ".parquet"])
def test_every_shape_in_every_kind_of_file(tmp_path, suffix, shape):
    path = write(
        tmp_path / f"rows{suffix}", [SHAPES[shape]] * 2, encoding="utf-8-sig", newline="\r\n"
    )
    found = [(row.prompt, row.answer, row.text, row.tools) for row in read_rows(path)]
    assert found == [([SYSTEM, ASK], SAY, None, None)] * 2


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_tools_calls_and_results_are_kept(tmp_path, suffix):
    result = {"role": "tool", "content": "21", "tool_call_id": "a1"}
    chats = [[ASK, call(city="Zürich"), result, SAY], [ASK, call(days=2)]]
    path = write(tmp_path / f"rows{suffix}", [{"messages": c, "tools": [TOOL]} for c in chats])
    assert [(row.messages, row.tools) for row in read_rows(path)] == [(c, [TOOL]) for c in chats]


def test_calls_in_other_spellings(tmp_path):
    function = {"name": "weather", "arguments": '{"days": 2}'}
    for said in (
        {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "assistant", "content": None, "function_call": function},
        turn("function_call", json.dumps(function)),
    ):
        row = one(tmp_path, {"messages": [ASK, said], "tools": json.dumps([TOOL])})
        assert (row.answer, row.tools) == (call(days=2), [TOOL])


def test_what_a_row_asks_and_answers(tmp_path):
    parts = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    assert one(tmp_path, {"messages": [parts]}).prompt == [parts]
    assert one(tmp_path, [ASK, SAY]).messages == [ASK, SAY]
    unanswered = one(tmp_path, {"messages": [ASK, SAY, ASK]})
    assert (unanswered.prompt, unanswered.answer) == ([ASK, SAY, ASK], None)
    assert one(tmp_path, {"prompt": "a", "completion": ""}).answer is None
    for expected in (0, False, {"role": "admin"}):
        answer = one(tmp_path, {"prompt": "a", "expected": expected}).answer
        assert answer["content"] == json.dumps(expected)
    alpaca = one(tmp_path, {"instruction": "a", "input": "b", "history": [["c", "d"]], "text": "e"})
    assert ([each["content"] for each in alpaca.prompt], alpaca.text) == (["c", "d", "a\n\nb"], "e")


@pytest.mark.parametrize(
    ("name", "data", "found"),
    [
        ("a.jsonl", '\n{"Text": "a\u2028b"}\n \n\ufeff"c"\n', [(2, "a\u2028b"), (4, "c")]),
        ("a.json", '[\n {\n  "text": "a"\n },\n "b"\n]\n', [(2, "a"), (5, "b")]),
        ("a.csv", '\nid;text\n1;"a\n,b"\n;\n2;c\n', [(3, "a\n,b"), (6, "c")]),
        ("a.csv", 'id, text\n1, "a, b"\n', [(2, "a, b")]),
        ("a.md", "\n[a], b\n\n  {c}", [(2, "[a], b\n\n"), (4, "  {c}")]),
        ("a.txt", "\tTitle\nText", [(1, "\tTitle\n"), (2, "Text")]),
        ("a.txt", "Hello,\nworld", [(1, "Hello,\n"), (2, "world")]),
    ],
)
def test_a_row_knows_its_line(tmp_path, name, data, found):
    (path := tmp_path / name).write_text(data, encoding="utf-8-sig", newline="\r\n")
    assert [(row.line, row.text) for row in read_rows(path)] == found


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_json_is_read_across_its_buffers_edge(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(files, "MAX_ROW", 64)
    texts = [f"{n} " + "é" * (n % 7) for n in range(200)]
    path = write(tmp_path / f"rows{suffix}", [{"text": text} for text in texts])
    lines = range(1, 201) if suffix == ".jsonl" else range(2, 602, 3)
    assert [(row.line, row.text) for row in read_rows(path)] == list(zip(lines, texts, strict=True))
    write(path, [{"text": "a"}, {"text": "b" * 500}])
    with pytest.raises(InputError, match=r"line [25]: the row is over 64 characters"):
        list(read_rows(path))


GOOD = b'{"text": "a"}\n'
REFUSALS = [
    ("a.jsonl", GOOD + b'{"txt": "b"}', "line 2: a row needs text.*'txt'"),
    ("a.jsonl", GOOD + b'{"text": "b"\n' + GOOD, "line 2: not JSON"),
    ("a.jsonl", GOOD + b'{"text": " "}', "line 2: text is empty"),
    ("a.jsonl", GOOD + b'{"text": 7}', "line 2: text must be a string"),
    ("a.jsonl", GOOD + b'{"prompt": "", "completion": "a"}', "line 2: prompt is empty"),
    ("a.jsonl", GOOD + b'{"messages": []}', "line 2: messages is empty"),
    ("a.jsonl", GOOD + rb'{"prompt": "\ud83d"}', r"line 2: \\ud83d is half a surrogate pair"),
    ("a.jsonl", GOOD + b"[" * 10**5, "line 2: the row is nested too deeply"),
    ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: each message needs a role"),
    ("a.jsonl", b'[{"role": "user", "content": ""}]', "line 1: every message is empty"),
    ("a.jsonl", b'[{"role": "user", "content": [{"type": "image"}]}]', "part of type image"),
    ("a.jsonl", b'[{"role": "assistant", "tool_calls": [{}]}]', "needs a function's name"),
    ("a.jsonl", GOOD.decode().encode("utf-16"), "not UTF-8"),
    ("a.json", b'["a",\n"b"\n"c"]', "line 3: not JSON .a comma"),
    ("a.json", b'["a"]\n["b"]', "line 2: not JSON .there is more"),
    ("a.json", b'["a", "b", ""]', "line 1, row 3: text is empty"),
    ("a.json", b"[]", "holds no text"),
    ("a.txt", b"\n \n", "holds no text"),
    ("a.txt", b"Tea\nor caf\xe9", "line 2: not UTF-8"),
    ("a.csv", b"id,body\n1,a\n", "line 1: the columns are 'id, body'"),
    ("a.csv", b"text,Text\na,b\n", "two text columns"),
    ("a.csv", b"id,text\n1,a\n2,\n", "line 3: text is empty"),
    ("a.csv", b"text\na\nb, c\n", "line 3: not a CSV row .it has 2 cells"),
    ("a.csv", b'text\na\n"b\nc\n', "line 3: not a CSV row"),
    ("a.csv", b"messages\n[{'role': 'user'}]\n", "line 2: messages is a string that is not JSON"),
    ("a.parquet", b"PAR1 cut short", "cannot be read as Parquet"),
    ("a.txt", GOOD, "looks like JSON. Rename it to end in .jsonl"),
    ("a", b'[\n  {\n    "text": "a"', "looks like JSON"),
    ("a.csv", GOOD, "looks like JSON"),
    ("a.txt", b"prompt,completion\r\na,b\r\n", "looks like CSV"),
    ("a.txt", b"Prompt, Completion\na, b\n", "looks like CSV"),
    ("a.dat", b'"id"\t"my text"\n1\tb\n', "looks like CSV"),
    ("a.jsonl", b"PAR1", "looks like Parquet"),
    ("a.jsonl.gz", gzip.compress(GOOD, mtime=0), "is an archive"),
]


@pytest.mark.parametrize(("name", "data", "cause"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_refused_with_file_line_and_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        check_rows(None, tmp_path / name)


def test_limits(tmp_path, monkeypatch):
    records = [{"text": "a" * 1000}] * 100
    packed, plain = (write(tmp_path / name, records) for name in ("a.parquet", "a.jsonl"))
    monkeypatch.setattr(rows, "MAX_ROWS", 99)
    with pytest.raises(InputError, match="over the limit of 99 rows"):
        check_rows(plain, None)
    monkeypatch.setattr(files, "MAX_BYTES", 50_000)
    assert packed.stat().st_size < 50_000
    for path in (packed, plain):
        with pytest.raises(InputError, match=r"over the limit of \d+ MiB"):
            check_rows(path, None)


def test_shared_rows_are_found_across_shapes_and_left_out(tmp_path):
    seen = write(tmp_path / "train.csv", [SHAPES["Alpaca"], {"Instruction": "a", "Output": "b"}])
    other = {"prompt": "a", "completion": "c"}
    scored = write(tmp_path / "test.jsonl", [other, SHAPES["ShareGPT"], other])
    assert [row.line for row in held_out(scored, seen)] == [1, 3]
    (warning,) = check_rows(seen, scored)
    assert warning.startswith("1 of the 3 rows of test.jsonl are in the calibration file, train.")
    assert check_rows(seen, write(scored, [other])) == []
    assert "gives no score" in check_rows(seen, seen)[0]


def test_a_text_files_short_lines_are_not_shared_rows(tmp_path):
    (seen := tmp_path / "a.txt").write_text("The river rose in the night.\n}\n")
    (scored := tmp_path / "b.txt").write_text("}\nThe river rose in the night.\n\nIt fell by noon.")
    assert [row.line for row in held_out(scored, seen)] == [1, 4]
    assert not list(held_out(seen, seen))
