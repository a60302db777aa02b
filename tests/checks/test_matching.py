"""Which answers each scoring takes for the right one."""

import json

import pytest

from edgeproof.checkpoint.replies import Call, Reply, ReplyParser
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.matching import agree, score
from edgeproof.config.rows import RowFile
from edgeproof.data.questions import as_said, questions
from tests.checkpoint.test_replies import TOOLS, tokenizer_with
from tests.formats.gguf.files import released

CALL = '{"name": "dim", "arguments": {"room": "attic", "percent": 5}}'
MARKED = f"<tool_call>\n{CALL}\n</tool_call>"
RUN = '{"name": "run", "parameters": "ls -l"}'
LABELS = ["card", "card arrival", "lost card", "refund", "满意", "不满意"]


@pytest.fixture(scope="module")
def said(tiny):
    parser = ReplyParser(Tokenizer(tiny()))
    return lambda text, tools=None: as_said(text, parser.parse(text, tools=tools))


def short(value):
    return str(value)[:20]


@pytest.mark.parametrize(
    ("right", "answer"),
    [
        ("Paris", " paris.\n"),
        ("Paris", '**"Paris"**!'),
        ("A", "(a)"),
        ("Zürich", "Zu\u0308rich"),
        ("满意", "「满意」。"),
        ("42", "４２"),
        ("1000", "1,000.0"),
        ("-0.5", "−.50"),
        ("$1,200", "$1200"),
        ("5 kg", "5.0kg"),
        ("Paris", "<think>\nLyon?\n</think>\n\nParis"),
        ("<think>Hm.</think>Paris", "[THINK]Lyon?[/THINK]Paris"),
        ('{"a": 1, "b": [2]}', '{"b":[2.0],"a":1}'),
        (MARKED, f"Dimming. {MARKED}"),
    ],
    ids=short,
)
def test_what_the_default_forgives(said, right, answer):
    assert score("whole", said(right), said(answer)) == 1


@pytest.mark.parametrize(
    ("right", "answer"),
    [
        ("42", "-42"),
        ("42", "42/7"),
        ("42", "It is 42"),
        ("5", ".5"),
        ("50", "50%"),
        ("7", "007"),
        ("102", "10²"),
        ("$5", "€5"),
        ("C", "C#"),
        ("?", "!"),
        ("cd", "cd .."),
        ("满意", "不满意"),
        ("spam", "not spam"),
        ("refund", ", ".join(LABELS)),
        ("Paris", ""),
        ("Paris", "<think>It must be Paris"),
        ('{"a": "x"}', '{"a": "X"}'),
        ('{"a": 1}', '```json\n{"a": 1}\n```'),
        ("No tool fits.", f"No tool fits. {MARKED}"),
    ],
    ids=short,
)
def test_what_the_default_does_not_forgive(said, right, answer):
    assert score("whole", said(right), said(answer)) == 0


@pytest.mark.parametrize("scoring", ["whole", "json"])
@pytest.mark.parametrize(
    ("right", "answer"),
    [
        (RUN, RUN.replace("ls -l", "rm -rf /")),
        (CALL, CALL[:-1] + ', "confirm": false}'),
        (f"[{CALL}]", f"[{CALL}"),
        ("[1, 2]", "[2, 1]"),
        ('{"a": 1}', '{"a": true}'),
        ('{"a": 1}', '{"a": "1"}'),
        ('{"a": null}', "{}"),
        ('{"a": 1}', '{"a": 1} and so on'),
        ('{"a": "x\\ny"}', '{"a": "x\ny"}'),
        ("[1]", "[" * 100_000),
        (MARKED, CALL),
        (MARKED, MARKED * 2),
        (MARKED, MARKED.replace("5", "6")),
        (MARKED, MARKED.removesuffix("</tool_call>")),
    ],
    ids=short,
)
def test_json_and_calls_must_be_whole_and_equal(said, scoring, right, answer):
    for tools in (None, TOOLS):
        assert score(scoring, said(right, tools), said(right, tools)) == 1
        assert score(scoring, said(right, tools), said(answer, tools)) == 0


@pytest.mark.parametrize(
    ("scoring", "right", "answer", "expected"),
    [
        ("exact", "not spam", " not\nspam ", 1),
        ("exact", "Paris", "paris", 0),
        ("json", '{"a": 1}', '```json\n{"a": 1.0}\n```', 1),
        ("json", "No tool fits.", "No tool fits.", 1),
        ("json", "No tool fits.", "Hello", 0),
        ("contains", "Paris", "It is PARIS.", 1),
        ("contains", "Paris", "It is not Paris.", 0),
        ("contains", "42", "6 × 7 = 42.", 1),
        ("contains", "42", "It is -42", 0),
        ("contains", "42", "It is 42/7", 0),
        ("contains", "42", "It is 142", 0),
        ("contains", "42", "It is 42.5", 0),
        ("contains", "5", "It is 42.5", 0),
        ("contains", "北京", "首都是北京。", 1),
        ("contains", "高兴", "他不太高兴", 0),
        ("contains", "满意", "不满意", 0),
        ("contains", "不满意", "客户不满意。", 1),
        ("contains", "card arrival", "It is about card arrival.", 1),
        ("contains", "card", "lost card", 0),
        ("contains", "refund", ", ".join(LABELS), 0),
        ("contains", "a.c", "abc", 0),
        ("contains", MARKED, MARKED * 2, 0),
        ("chrf", "The tide turns.", "The tide turns.", 1),
        ("chrf", "The tide turns.", "Zzq", 0),
        # Its characters and its pair are all right, and recall 2/4 and 1/3 of the right one's.
        ("chrf", "abcd", "ab", pytest.approx(5 * (5 / 12) / (4 + 5 / 12))),
    ],
    ids=short,
)
def test_the_scorings_that_must_be_asked_for(said, scoring, right, answer, expected):
    assert score(scoring, said(right), said(answer), others=LABELS) == expected


def test_an_answer_may_repeat_a_fact_from_its_prompt_but_not_the_choices(said):
    def contained(prompt):
        answer = said("Paris, in France")
        return score("contains", said("Paris"), answer, prompt, ["paris", "france"])

    assert (contained("The capital of France?"), contained("Paris or France?")) == (1, 0)


@pytest.mark.parametrize("scoring", ["whole", "exact", "json", "contains", "chrf"])
def test_an_answer_that_was_cut_off_is_none(said, scoring):
    assert score(scoring, said("Paris"), said("Paris").but(cut_off=True)) == 0


def test_unfinished_thoughts_agree_only_if_they_are_the_same(said):
    first, second = said("<think>Paris"), said("<think>Lyon")
    assert (agree("whole", first, first), agree("whole", first, second)) == (True, False)


def asked_of(tokenizer, folder, record):
    (folder / "task.jsonl").write_text(json.dumps(record))
    (asked,) = questions(RowFile(folder / "task.jsonl"), tokenizer, 10_000)
    return asked


def test_null_fields_of_an_answer_that_was_an_object_may_be_absent(said, tiny, tmp_path):
    record = {"prompt": "a", "expected": {"town": "Oslo", "days": None}}
    expected = asked_of(Tokenizer(tiny()), tmp_path, record).expected
    answers = ('{"town": "Oslo"}', '{"town": "Oslo", "days": null}', '{"town": "Oslo", "days": 2}')
    assert [score("whole", expected, said(answer)) for answer in answers] == [1, 1, 0]


@pytest.mark.parametrize(
    ("template", "call", "several"),
    [
        (
            "google-gemma-4-31B-it",
            '<|tool_call>call:weather{town:<|"|>Oslo<|"|>,days:2}<tool_call|>',
            "{}<|tool_call>call:delete_all{{}}<tool_call|>",
        ),
        (
            "LFM2.5-8B-A1B",
            "<|tool_call_start|>[weather(town='Oslo', days=2)]<|tool_call_end|>",
            "<|tool_call_start|>[weather(town='Oslo', days=2), delete_all()]<|tool_call_end|>",
        ),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            '[TOOL_CALLS]weather[ARGS]{"town": "Oslo", "days": 2}',
            "{}[TOOL_CALLS]delete_all[ARGS]{{}}",
        ),
        (
            "Qwen3.5-4B",
            "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=town>\nOslo\n"
            "</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
            "{}\n<tool_call>\n<function=delete_all>\n</function>\n</tool_call>",
        ),
    ],
    ids=short,
)
@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools", "no tools"])
def test_calls_in_each_familys_own_syntax(tmp_path, template, call, several, tools):
    """The row has the arguments in the other order."""
    tokenizer = tokenizer_with(released(template), tmp_path)
    right = Reply("", calls=(Call("weather", {"days": 2, "town": "Oslo"}),)).message()
    record = {"messages": [{"role": "user", "content": "Oslo?"}, right], "tools": tools}
    asked = asked_of(tokenizer, tmp_path, record)

    def scored(text):
        reply = ReplyParser(tokenizer).parse(text, asked.rendered, asked.tools)
        return score("whole", asked.expected, as_said(text, reply))

    assert scored(call) == 1
    assert scored(several.format(call)) == 0
    assert scored(call.replace("Oslo", "oslo")) == 0
    assert scored(call[:-1]) == 0


def test_a_shorter_context_does_not_make_another_answer(said):
    long = said("The Nile is a river").but(cut_off=True)
    assert agree("whole", said("The Nile").but(cut_off=True), long)
    assert not agree("whole", said("The Seine").but(cut_off=True), long)
    assert not agree("whole", said("The Nile"), long)
