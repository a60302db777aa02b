import pytest

from edgeproof.checks.matching import choose_scoring, matches
from edgeproof.checks.task import Paired
from edgeproof.records.task import Answered, Answers

CALL = '{"name": "dim", "arguments": {"room": "attic", "percent": 5}}'
MARKED = f"<tool_call>\n{CALL}\n</tool_call>"


@pytest.mark.parametrize(
    ("scoring", "right", "answer", "verdict"),
    [
        ("exact", "not spam", " not\nspam ", True),
        ("exact", "spam", "not spam", False),
        ("exact", "Paris", "paris", False),
        ("exact", "Paris", "<think>\nLyon?\n</think>\n\nParis", True),
        ("contains", "Paris", "It is PARIS.", True),
        ("contains", "42", "It is 142", False),
        ("contains", "42", "It is 42.5", False),
        ("contains", "5", "It is 42.5", False),
        ("contains", "北京", "首都是北京。", True),
        ("contains", "a.c", "abc", False),
        ("contains", "", "anything", False),
        ("json", '{"a": 1, "b": [2]}', '```json\n{"b":[2.0],"a":1}\n```', True),
        ("json", '{"a": 1}', '{"a": true}', False),
        ("json", '{"a": 1}', '{"a": "1"}', False),
        ("json", '{"a": 1}', '{"a": 1} and so on', False),
        ("json", '{"a": "x  y"}', '{"a": "x y"}', False),
        ("json", "[1, 2]", "[2, 1]", False),
        ("json", "No tool fits.", "No tool fits.", True),
        ("json", "No tool fits.", "Hello", False),
        ("json", "[1]", "[" * 100_000, False),
        ("json", CALL, MARKED, True),
        ("json", MARKED, f"Dimming. {MARKED}", True),
        (
            "json",
            CALL,
            '{"id": "7", "name": "dim", "parameters": {"percent": 5, "room": "attic"}}',
            True,
        ),
        (
            "json",
            CALL,
            r'{"name": "dim", "arguments": "{\"room\": \"attic\", \"percent\": 5}"}',
            True,
        ),
        ("json", MARKED, CALL, False),
        ("json", MARKED, MARKED * 2, False),
        ("json", MARKED, MARKED.replace("5", "6"), False),
        ("json", CALL, CALL[:-1], False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_matching(scoring, right, answer, verdict):
    assert matches(scoring, right, answer) is verdict


@pytest.mark.parametrize(
    ("right", "scoring"),
    [
        ([MARKED, "No tool fits."], "json"),
        (['{"a": 1}', "[]"], "json"),
        (["Paris", "42", "New York"], "contains"),
        (["spam", "not spam", "spam", "not spam"], "exact"),
        (["spam", "not spam"], "exact"),
        (["Your parcel left this morning.", "Yes"], "exact"),
    ],
)
def test_scoring_is_chosen_from_the_rows(right, scoring):
    assert choose_scoring(right) == scoring


def paired(both_right, lost, gained, both_wrong):
    cases = ["yy"] * both_right + ["yn"] * lost + ["ny"] * gained + ["nm"] * both_wrong

    def answers(which):
        rows = [
            Answered(index=i, line=i + 1, prompt="?", expected="y", answer=c[which])
            for i, c in enumerate(cases)
        ]
        return Answers(rows=rows, asked="", prefill_tok_s=1, decode_tok_s=1)

    return Paired.of(answers(0), answers(1), "exact")


def test_scores_and_their_paired_error():
    found = paired(80, 10, 4, 6)
    assert found.evidence().metrics == {
        "task_score": 0.84,
        "task_score_original": 0.9,
        "task_agreement": 0.8,
        "task_drop_error": pytest.approx(0.03752, abs=1e-5),  # sqrt(15 - 36 / 102) / 102
        "task_rows": 100,
    }
    assert [pair.right for pair in found.shown()[:11]] == [(True, False)] * 10 + [(False, False)]


@pytest.mark.parametrize(
    ("counts", "warning"),
    [
        ((10, 0, 0, 0), "10 rows are too few to tell"),
        ((400, 0, 0, 0), None),
        ((10, 30, 0, 0), None),
        ((0, 0, 0, 400), "The original gets no row of the task right"),
    ],
)
def test_it_says_when_it_cannot_tell(counts, warning):
    found = [text[: len(warning or "")] for text in paired(*counts).warnings(0.03)]
    assert found == ([warning] if warning else [])
