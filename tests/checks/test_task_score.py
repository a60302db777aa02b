"""From two models' answers to a score, and the tasks that can give none."""

import pytest

from edgeproof.checks.baseline import check_task_can_tell
from edgeproof.checks.function import call_function, stored
from edgeproof.checks.scorer import Scorer
from edgeproof.checks.task import Paired
from edgeproof.checks.verdict import judge, unapplied
from edgeproof.config.gates import BUDGETS
from edgeproof.config.scoring import Function
from edgeproof.errors import InputError
from edgeproof.records.task import Answered, Answers, Said, Task

GATES = BUDGETS["8bit"]


def said(text):
    """Text that ends in an ellipsis was cut off."""
    return text and Said(text=text, content=text, cut_off=text.endswith("…"))


def answers(rights, given):
    rows = [
        Answered(index=index, line=index + 1, prompt="?", expected=said(right), answer=said(text))
        for index, (right, text) in enumerate(zip(rights, given, strict=True))
    ]
    return Answers(rows=rows, asked="")


def paired(both_right, lost, gained, both_wrong):
    cases = ["yy"] * both_right + ["yn"] * lost + ["ny"] * gained + ["nm"] * both_wrong
    first, second = (answers("y" * len(cases), given) for given in zip(*cases, strict=True))
    return Paired.of(first, second, None)


def test_scores_and_their_paired_error():
    found = paired(80, 10, 4, 6)
    assert found.evidence().metrics == {
        "task_score": 0.84,
        "task_score_original": 0.9,
        "task_agreement": 0.8,
        "task_drop_error": pytest.approx(0.03752, abs=1e-5),  # sqrt(15 - 36 / 102) / 102
        "task_rows": 100,
        "task_cut_off": 0,
    }
    shown = [(1, 0)] * 10 + [(0, 1)] * 4 + [(0, 0)] * 6 + [(1, 1)] * 3
    assert [pair.scores for pair in found.shown()] == shown


@pytest.mark.parametrize(
    ("counts", "warns"), [((10, 0, 0, 0), True), ((400, 0, 0, 0), False), ((10, 30, 0, 0), False)]
)
def test_it_says_when_the_rows_are_too_few(counts, warns):
    assert ["rows are too few" in text for text in paired(*counts).warnings(0.03)] == [True] * warns


def test_rows_with_no_answer_add_nothing_to_the_score_and_are_held_to_the_original():
    rights = ["a", "b", None, None]
    found = Paired.of(answers(rights, "axcd"), answers(rights, "axce"), None)
    evidence = found.evidence()
    assert (evidence.metrics["task_score"], found.task("").rows) == (0.5, 2)
    checks = [judge(each, GATES) for each in evidence.measurements]
    failed = [(check.name, check.value) for check in checks if check.status == "failed"]
    assert failed == [("disagreement with the original", 0.5)]


def test_agreement_never_meets_a_least_score():
    same = answers([None, None], "ab")
    gates = GATES.but(min_task_score=0.5)
    checks = [judge(each, gates) for each in Paired.of(same, same, None).evidence().measurements]
    assert [check.status for check in checks] == ["passed"]
    assert [(check.key, check.status) for check in unapplied(checks, gates, GATES)] == [
        ("min_task_score", "failed")
    ]


@pytest.mark.parametrize(
    ("limit", "fails"),
    [
        ({"max_evaluation_kl": 9}, True),
        ({"min_recall_ratio": 0.9}, True),
        ({"min_stop_ratio": 0}, False),
    ],
)
def test_a_stricter_limit_that_judged_nothing_fails(limit, fails):
    keys = [check.key for check in unapplied([], GATES.but(**limit), GATES)]
    assert keys == ([*limit] if fails else [])


def test_overlap_tells_summaries_from_fluent_text_about_something_else():
    rights = ["The tide turns at noon.", "Bread keeps for three days.", "Buses stop at nine."]
    close = ["At noon the tide turns.", "Bread keeps three days.", "The buses stop at nine."]
    original = answers(rights, close)
    with pytest.raises(InputError, match="For free text, set scoring to chrf"):
        check_task_can_tell(original.rows, Scorer(None), GATES, "a.csv")
    check_task_can_tell(original.rows, Scorer("chrf"), GATES, "a.csv")
    found = Paired.of(original, answers(rights, close[1:] + close[:1]), "chrf")
    assert found.score(0) > 0.6 > 0.2 > found.score(1)


@pytest.mark.parametrize(
    ("rights", "given", "limits", "message"),
    [
        (
            "ab" * 15,
            "a" + "x" * 29,
            {},
            "scores 3.3%.*At line 2 it answers 'x', and the right .* 'b'",
        ),
        ("ab", ["a…", "b…"], {}, "2 of its 2 answers were cut off.*longer context"),
        ("a" * 49 + "b", "a" * 49 + "b", {}, "always answers 'a' would pass with 98.0%"),
        ("ab" * 5, "a" + "x" * 9, {"max_task_drop": 0.2}, "scores 10.0%"),
        ("a" * 49 + "b", "a" * 49 + "b", {"max_task_drop": 0.01}, None),
        ("a" * 49 + "b", "a" * 49 + "b", {"min_task_score": 0.99}, None),
        ("aaaa", "aaaa", {}, None),
        ("abcd", "abxx", {}, None),
    ],
)
def test_a_task_that_would_pass_a_broken_file_is_refused(rights, given, limits, message):
    arguments = (answers(rights, given).rows, Scorer(None), GATES.but(**limits), "a.csv")
    if message:
        with pytest.raises(InputError, match=f"a.csv cannot tell a good file.*{message}"):
            check_task_can_tell(*arguments)
    else:
        check_task_can_tell(*arguments)


def test_a_function_object_scores_in_another_process_and_never_sees_a_cut_off_answer():
    credit = {"a": 1, "x": 0.25}
    function = stored(lambda answer, expected: credit[answer] * (expected != "c"))
    rows = answers("abcd", ["a", "x", "a", "d…"]).rows
    assert Scorer(function).scores(rows) == [1, 0.25, 0, 0]


def test_a_function_that_takes_anything_is_refused():
    scorer = Scorer(stored(lambda answer: True))
    with pytest.raises(InputError, match=r"would pass with 100\.0%"):
        check_task_can_tell(answers([None, None], "ab").rows, scorer, GATES, "a.csv")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import absent_module", "cannot be loaded: ModuleNotFoundError"),
        ("def other(answer): ...", "has no function called score"),
        ("def score(guess, gold): ...", r"takes \(guess, gold\)\. Give it answer"),
        ("def score(answer): return 7", "returned 7 for the row at line 1"),
        ("def score(answer): ...", "returned None"),
        (
            "def score(answer):\n    int(answer)",
            r"raised ValueError.*\(mine.py, line 2\) for the row",
        ),
    ],
)
def test_a_faulty_function_is_one_message(tmp_path, code, message):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(InputError, match=message):
        Scorer(Function(path=tmp_path / "mine.py")).scores(answers("a", "a").rows)


def test_a_function_imports_its_neighbours(tmp_path):
    (tmp_path / "rules.py").write_text("def same(answer, expected): return answer == expected")
    (tmp_path / "mine.py").write_text("from rules import same")
    assert call_function(Function(path=tmp_path / "mine.py", name="same")).needs_expected


def test_an_earlier_releases_record_of_a_task_opens():
    stored_task = {"file": "a.csv", "digest": "0", "scoring": "contains", "rows": 3}
    assert Task(**stored_task).model_dump() == stored_task | {"measures": "score"}
