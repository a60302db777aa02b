"""Every kind of file and shape of row gives the same rows, or a refusal with its line."""

import csv
import gzip
import json

import pyarrow
import pytest
from pyarrow import parquet

from edgeproof.config.rows import Columns, RowFile
from edgeproof.data import files, rows
from edgeproof.data.overlap import held_out
from edgeproof.data.rows import read_rows
from edgeproof.data.task import task_rows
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


def read(path, *prompt, answer=None):
    return list(read_rows(RowFile(path, Columns(prompt, answer))))


def one(tmp_path, record, *prompt, answer=None):
    path = tmp_path / "rows.jsonl"
    path.write_text(json.dumps(record))
    (row,) = read(path, *prompt, answer=answer)
    return row


def texts(row):
    return [message["content"] for message in row.messages]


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
    "answer beside messages": {"messages": [SYSTEM, ASK], "answer": SAY["content"]},
    "content before role": {
        "prompt": [dict(reversed(each.items())) for each in (SYSTEM, ASK)],
        "Ground Truth": SAY["content"],
    },
    "label": {"system": SYSTEM["content"], "text": ASK["content"], "label": SAY["content"]},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("suffix", [".jsonl", ".JSON", ".csv", ".tsv", ".parquet"])
def test_every_shape_in_every_kind_of_file(tmp_path, suffix, shape):
    path = write(
        tmp_path / f"rows{suffix}", [SHAPES[shape]] * 2, encoding="utf-8-sig", newline="\r\n"
    )
    found = [(row.prompt, row.answer, row.text, row.tools) for row in read(path)]
    assert found == [([SYSTEM, ASK], SAY, None, None)] * 2


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_tools_calls_and_results_are_kept(tmp_path, suffix):
    result = {"role": "tool", "content": "21", "tool_call_id": "a1"}
    chats = [[ASK, call(city="Zürich"), result, SAY], [ASK, call(days=2)]]
    path = write(tmp_path / f"rows{suffix}", [{"messages": c, "tools": [TOOL]} for c in chats])
    assert [(row.messages, row.tools) for row in read(path)] == [(c, [TOOL]) for c in chats]


def test_an_export_from_parquet_has_the_rows_that_went_in(tmp_path):
    def tool(name, **properties):
        parameters = {"type": "object", "properties": properties}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    tools = [
        tool("weather", city={"type": "string", "default": None}),
        tool("weather", days={"type": "integer"}),
    ]
    records = [
        {"messages": [ASK, call(city="Zürich", at={"hour": 9})], "tools": tools[:1]},
        {"messages": [ASK, call(days=2, at={"day": 1})], "tools": tools[1:]},
    ]
    packed = write(tmp_path / "rows.parquet", records)
    exported = write(tmp_path / "rows.jsonl", parquet.read_table(packed).to_pylist())
    assert '"days": null' in exported.read_text()
    for path in (packed, exported):
        assert [{"messages": row.messages, "tools": row.tools} for row in read(path)] == records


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
    records = ({"role": "admin"}, {"from": "USD", "value": 5}, [{"role": "user", "content": "b"}])
    for expected in (0, False, *records):
        answer = one(tmp_path, {"prompt": "a", "expected": expected}).answer
        assert answer["content"] == json.dumps(expected)


LONG = "The tide turns at noon."


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Translate", "input": "Hi", "output": "Salut"}, ["Translate\n\nHi", "Salut"]),
        ({"prompt": "Is it good?", "input": "good", "label": 1}, ["Is it good?\n\ngood", "1"]),
        ({"prompt": f"Sum up: {LONG}", "input": LONG, "output": "b"}, [f"Sum up: {LONG}", "b"]),
        ({"question": "a", "input": "b", "context": "c", "answer": "d"}, ["a\n\nb\n\nc", "d"]),
        ({"text": "a", "context": "b", "label": "c"}, ["a\n\nb", "c"]),
        ({"query": "tide", "text": LONG, "label": "yes"}, [f"tide\n\n{LONG}", "yes"]),
        ({"instruction": "a", "history": [["b", "c"]]}, ["b", "c", "a"]),
        ({"messages": [ASK], "context": "b", "answer": "c"}, [f"{ASK['content']}\n\nb", "c"]),
        ({"messages": [ASK, SAY], "input": "Zürich"}, [ASK["content"], SAY["content"]]),
        ({"messages": [ASK, SAY], "answer": "21"}, [ASK["content"], SAY["content"]]),
        ({"messages": [ASK, SAY], "expected": "21"}, [ASK["content"], "21"]),
        ({"instruction": "a", "response": "b", "category": "c"}, ["a", "b"]),
        ({"instruction": "a", "response": "", "category": "c"}, ["a"]),
        ({"sentence": "a", "label": 3, "label_text": "b"}, ["a", "b"]),
    ],
)
def test_no_part_of_a_prompt_and_no_answer_is_dropped(tmp_path, record, expected):
    row = one(tmp_path, record)
    assert (texts(row), row.text) == (expected, None)


def test_a_rendered_text_is_used_as_it_stands_and_is_no_part_of_the_prompt(tmp_path):
    text = "### Instruction:\nAdd\n### Input:\n2, 2\n### Response:\nFour</s>"
    row = one(tmp_path, {"instruction": "Add", "input": "2, 2", "output": "Four", "text": text})
    assert (texts(row), row.text) == (["Add\n\n2, 2", "Four"], text)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".tsv", ".parquet"])
def test_columns_that_the_user_names(tmp_path, suffix):
    record = {"Title": "a", "Body": "b", "context": "c", "Star rating": "d", "label": "e"}
    path = write(tmp_path / f"rows{suffix}", [record])
    (row,) = read(path, "body", "title", answer="star_rating")
    assert (texts(row), row.unread) == (["b\n\na\n\nc", "d"], ("label",))
    assert texts(read(path, "body", "label", answer="context")[0]) == ["b\n\ne", "c"]
    assert read(path, "body", answer="none")[0].answer is None
    with pytest.raises(InputError, match="prompt_column names bdy, but the columns are title, b"):
        read(path, "bdy")
    with pytest.raises(InputError, match="answer_column names stars, but the columns are title"):
        read(path, "body", answer="stars")
    (row,) = read_rows(RowFile(path, Columns(("review",), "stars"), may_lack_columns=True))
    assert texts(row) == ["c", "e"]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_task_with_no_answer_is_refused_if_another_column_may_hold_it(tmp_path, suffix):
    path = write(tmp_path / f"a{suffix}", [{"id": "1", "text": "a", "stars": "5", "verdict": "b"}])
    with pytest.raises(InputError, match=r"columns are not read: stars, verdict\. Name the answer"):
        task_rows(RowFile(path))
    assert task_rows(RowFile(path, Columns(answer="none")))[0].answer is None
    write(path, [{"id": "1", "Unnamed: 0": "0", "text": "a"}])
    assert task_rows(RowFile(path))[0].prompt == [{"role": "user", "content": "a"}]


@pytest.mark.parametrize(
    ("name", "data", "found"),
    [
        ("a.jsonl", '\n{"Text": "a\u2028b"}\n \n\ufeff"c"\n', [(2, "a\u2028b"), (4, "c")]),
        ("a.json", '[\n {\n  "text": "a"\n },\n "b"\n]\n', [(1, "a"), (2, "b")]),
        ("a.json", '{"text": "a"}\n{"text": " "}\n{"text": "b"}', [(1, "a"), (3, "b")]),
        ("a.csv", "My export,\n\nid,text\n1,a\n2,\n3,b\n", [(4, "a"), (6, "b")]),
        ("a.tsv", 'id\ttext\n1\t"a\nb"\n2\tsize 5"\n', [(2, "a\nb"), (4, 'size 5"')]),
        ("a.txt", "Hello,world\nin prose", [(1, "Hello,world\n"), (2, "in prose")]),
        ("a.txt", '["Yes", she said]', [(1, '["Yes", she said]')]),
        ("a.csv", '\nid;text\n1;"a\n,b"\n;\n2;c\n', [(3, "a\n,b"), (6, "c")]),
        ("a.csv", 'id, text\n1, "a, b"\n', [(2, "a, b")]),
        ("a.md", "\n[a], b\n\n  {c}", [(2, "[a], b\n\n"), (4, "  {c}")]),
        ("a.txt", "\tTitle\nText", [(1, "\tTitle\n"), (2, "Text")]),
        ("a.txt", "Hello,\nworld", [(1, "Hello,\n"), (2, "world")]),
    ],
)
def test_a_row_knows_its_line(tmp_path, name, data, found):
    (path := tmp_path / name).write_text(data, encoding="utf-8-sig", newline="\r\n")
    assert [(row.place.number, row.text) for row in read(path)] == found


GOOD = b'{"text": "a"}\n'
REFUSALS = [
    ("a.jsonl", GOOD + b'{"txt": "b"}', "line 2: the columns are txt, and a row needs text"),
    ("a.jsonl", GOOD + b'{"text": "b"\n' + GOOD, "line 2: not JSON"),
    ("a.jsonl", GOOD + b'{"text": 7}', "line 2: text must be a string"),
    ("a.jsonl", GOOD + b'{"prompt": "", "completion": "a"}', "line 2: .* answer and no prompt"),
    ("a.jsonl", GOOD + b'{"messages": []}', "line 2: messages is empty"),
    ("a.jsonl", GOOD + rb'{"prompt": "\ud83d"}', r"line 2: \\ud83d is half a surrogate pair"),
    ("a.jsonl", GOOD + b"[" * 10**5, "line 2: the row is nested too deeply"),
    ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: each message needs a role"),
    ("a.jsonl", b'[{"role": "user", "content": ""}]', "line 1: every message is empty"),
    ("a.jsonl", b'[{"role": "user", "content": [{"type": "image"}]}]', "part of type image"),
    ("a.jsonl", b'[{"role": "assistant", "tool_calls": [{}]}]', "needs a function's name"),
    ("a.jsonl", GOOD.decode().encode("utf-16"), "not UTF-8"),
    ("a.json", b'["a",\n"b"\n"c"]', "line 3: not JSON .Expecting ','"),
    ("a.json", b'["a", "b", 7]', "row 3: text must be a string"),
    ("a.json", b"[]", "holds no text"),
    ("a.txt", b"\n \n", "holds no text"),
    ("a.txt", b"Tea\nor caf\xe9", "line 2: not UTF-8"),
    ("a.csv", b"id;body\n1;a\n", "line 1: the columns are id, body.*--prompt-column"),
    ("a.csv", b"text,Text\na,b\n", "two text columns"),
    ("a.csv", b"text\na\nb, c\n", "line 3: not a CSV row .it has 2 cells"),
    ("a.csv", b'text\na\n"b\nc\n', "line 3: not a CSV row"),
    ("a.tsv", b'text\tlabel\n"a\tA\nb\tB\nsize 5"\tC\n', "line 2: .*a quote opens a cell here"),
    ("a.csv", b"messages\n[{'role': 'user'}]\n", "line 2: messages is a string that is not JSON"),
    ("a.csv", b"prompt\n\"[{'content': 'a', 'role': 'user'}]\"\n", "as Python prints it"),
    ("a.parquet", b"PAR1 cut short", "cannot be read as Parquet"),
    ("a.jsonl.gz", gzip.compress(GOOD, mtime=0), "Unpack an archive"),
]


@pytest.mark.parametrize(("name", "data", "cause"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_refused_with_file_line_and_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(tmp_path / name)


def test_limits(tmp_path, monkeypatch):
    records = [{"text": "a" * 1000}] * 100
    packed, plain = (write(tmp_path / name, records) for name in ("a.parquet", "a.jsonl"))
    with monkeypatch.context() as patch:
        patch.setattr(rows, "MAX_ROW", 999)
        with pytest.raises(InputError, match="line 1: the row is over the limit of 999 characters"):
            read(plain)
    monkeypatch.setattr(rows, "MAX_ROWS", 99)
    with pytest.raises(InputError, match="over the limit of 99 rows"):
        read(plain)
    monkeypatch.setattr(files, "MAX_BYTES", 50_000)
    assert packed.stat().st_size < 50_000
    for path in (packed, plain):
        with pytest.raises(InputError, match=r"over the limit of \d+ MiB"):
            read(path)


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("record", "is_shared"),
    [
        (SHAPES["ShareGPT"], True),
        ({"messages": [SYSTEM, ASK]}, True),
        ({"text": " ".join(ASK["content"].split())}, True),
        ({"prompt": "First", "completion": "another answer"}, True),
        ({"messages": [SYSTEM, user("First")]}, True),
        ({"messages": [user("First"), SAY, user("Second")]}, True),
        ({"prompt": "Second"}, False),
        ({"messages": [SYSTEM | {"content": "Be rude."}, ASK]}, False),
    ],
)
def test_a_prompt_that_calibration_has_is_left_out_in_any_shape(tmp_path, record, is_shared):
    chat = {"messages": [user("First"), SAY, user("Second"), SAY]}
    seen = RowFile(write(tmp_path / "train.csv", [SHAPES["Alpaca"], chat]))
    scored = RowFile(write(tmp_path / "test.jsonl", [{"prompt": "New"}, record]))
    kept = [0] if is_shared else [0, 1]
    assert [row.index for row in held_out(scored, seen)] == kept
    assert [row.index for row in task_rows(scored, seen)] == kept


def test_a_text_files_short_lines_are_shared_as_prompts_and_not_as_prose(tmp_path):
    seen, scored = RowFile(tmp_path / "a.txt"), RowFile(tmp_path / "b.txt")
    seen.path.write_text("The river rose in the night.\n}\n")
    scored.path.write_text("}\nThe river rose in the night.\n\nIt fell by noon.")
    assert [row.place.number for row in held_out(scored, seen)] == [1, 4]
    assert [row.place.number for row in task_rows(scored, seen)] == [4]
    assert not list(held_out(seen, seen))
