"""The user's own rows: the gate, comparing artifacts, and keeping the better release."""

import json
import shutil

import pytest
import torch

import edgeproof
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config import document
from edgeproof.config.pipeline import Pipeline
from edgeproof.config.rows import RowFile
from edgeproof.data.questions import questions
from edgeproof.data.windows import answered_chats
from edgeproof.errors import InputError, PublishError
from edgeproof.service.embedded import run_here
from edgeproof.stages.execute import run_stage
from edgeproof.stages.matrix import Matrix
from edgeproof.workspace import Workspace
from tests.artifacts import contents
from tests.jobs import build, lowered, planned
from tests.models import TEMPLATE, save, save_tokenizer, tiny_model

pytestmark = pytest.mark.in_process

SYSTEM = {"role": "system", "content": "Call."}
ROOMS = ["attic<b>", "porch", "cellar", "hall"]
CALLS = TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}",
)


def chat(room):
    call = {"type": "function", "function": {"name": "dim", "arguments": {"r": room[:2]}}}
    asked = {"role": "user", "content": f"Dim the {room}"}
    return [SYSTEM, asked, {"role": "assistant", "content": None, "tool_calls": [call]}]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    rows = [{"messages": chat(room)} for room in ROOMS]
    return write(tmp_path_factory.mktemp("task") / "calls.jsonl", rows)


def taught(rooms, folder):
    model = tiny_model("llama")
    tokenizer = Tokenizer(save(model, folder, CALLS))
    texts = [torch.tensor([tokenizer.chat(chat(room), answer=False)]) for room in rooms]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for _ in range(80):
        optimizer.zero_grad()
        sum(model(text, labels=text).loss for text in texts).backward()
        optimizer.step()
    return save(model, folder, CALLS)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A model that has learnt the task's rows."""
    return taught(ROOMS, tmp_path_factory.mktemp("models") / "caller")


@pytest.fixture(scope="module")
def untuned(tmp_path_factory):
    return save(tiny_model("llama"), tmp_path_factory.mktemp("models") / "caller", CALLS)


def test_a_file_that_does_the_task_passes_and_its_rows_stay_private(tuned, task, tmp_path):
    outcome = build(tuned, task=task, gates={"min_task_score": 1})
    result = outcome.result()
    assert (result.reason, result.scoring) == (None, "whole")
    assert [result.metrics[f"task_{k}"] for k in ("score", "score_original", "agreement")] == [
        1
    ] * 3
    assert result.warnings[-1].startswith("4 rows are too few to tell")
    assert "| Task score | 100.0% |" in (result.path / "README.md").read_text()
    report = result.report.read_text()
    assert result.report.parent == result.path
    assert "Dim the attic&lt;b&gt;" in report
    assert "Why is the sky blue?" not in report
    for asked, folder in (
        (False, result.path),
        (True, build(tuned, task=task, publish_rows=True).folder),
    ):
        edgeproof.publish_folder(folder, tmp_path / str(asked))
        assert any(b"porch" in data for data in contents(tmp_path / str(asked)).values()) is asked


def test_recipes_share_the_originals_answers_and_a_scoring_runs_nothing_again(tuned, task):
    keys = planned(tuned, task=task).stage_keys
    other = planned(tuned, "pt2", task=task).stage_keys
    assert (other["answers"], other["task"] != keys["task"]) == (keys["answers"], True)
    assert planned(tuned, task=task, scoring="EXACT").stage_keys == keys
    assert planned(tuned, task=task, answer_column="none").stage_keys["task"] != keys["task"]


def test_the_users_own_function_scores_the_rows_and_an_edit_to_it_counts(tuned, task, tmp_path):
    file = tmp_path / "mine.py"
    code = "def score(calls, expected_calls, prompt):\n    return calls == expected_calls"
    file.write_text(f"{code} and 'porch' not in prompt")
    first = build(tuned, task=task, scoring=str(file)).manifest
    file.write_text(f"{code} and 0.5")
    second = build(tuned, task=task, scoring=f"{file}:score").manifest
    assert [each.metrics["task_score"] for each in (first, second)] == [0.75, 0.5]
    assert (second.task.scoring, second.task.digest != first.task.digest) == ("function", True)
    assert str(tmp_path) not in second.model_dump_json()


def test_a_file_that_has_forgotten_the_task_fails_and_its_rows_are_shown(tuned, untuned, task):
    counts = []
    result = edgeproof.verify(
        lowered(untuned), tuned, task=task, progress=lambda *step: counts.append(step[2])
    )
    assert (
        "task: drop in task score is 1 against a limit of 0.03 (gates.max_task_drop)"
        in result.reason
    )
    assert (result.metrics["task_score"], result.metrics["task_score_original"]) == (0, 1)
    assert result.report.read_text().count(">wrong<") == len(ROOMS)
    assert "task" in counts


def test_a_model_that_never_did_the_task_fails_a_least_score(untuned, task):
    manifest = build(untuned, task=task, gates={"min_task_score": 0.5}).manifest
    assert manifest.reason == "task: task score is 0 against a limit of 0.5 (gates.min_task_score)"
    # The original answered rows of four lengths in one batch, and the file one by one.
    assert manifest.metrics["task_agreement"] == 1
    with pytest.raises(InputError, match=r"cannot tell a good file.* The original scores 0\.0%"):
        build(untuned, task=task)


def test_prompts_alone_are_held_to_the_original_and_calibration_rows_are_left_out(tuned, tmp_path):
    rows = [{"messages": chat(room)[:-1]} for room in ROOMS]
    calibration = write(tmp_path / "seen.jsonl", [{"messages": chat(ROOMS[0])}] * 30)
    recipe = {"base": "xnnpack-8da8w", "calibration": calibration}
    asked = write(tmp_path / "asked.jsonl", rows)
    outcome = build(tuned, recipe, task=asked)
    manifest = outcome.manifest
    assert (manifest.task.rows, manifest.task.measures) == (3, "agreement")
    assert (manifest.metrics["task_agreement"], manifest.metrics.get("task_score")) == (1, None)
    assert manifest.warnings[0].startswith("1 of the 4 rows of asked.jsonl")
    for page in (outcome.folder / "README.md", outcome.report):
        assert "no right answers" in page.read_text()
        assert "task score" not in page.read_text().lower()
    for keys in ({"gates": {"min_task_score": 0.5}}, {"scoring": "chrf"}):
        with pytest.raises(InputError, match="gives no score, only agreement"):
            planned(tuned, task=asked, **keys)


def test_evaluation_is_gated_on_the_answers_tokens(tuned, task):
    tokenizer = Tokenizer(tuned)
    tokens, start = next(answered_chats(RowFile(task), tokenizer, 1000, 128, None))
    assert tokenizer.decode(tokens[start:]) == '<call>{"name": "dim", "arguments": {"r": "at"}}\n'
    manifest = build(
        tuned, "xnnpack-8da8w", evaluation=task, gates={"max_evaluation_kl": 1e-12}
    ).manifest
    (check,) = (check for check in manifest.checks if check.key == "max_evaluation_kl")
    assert (check.status, check.value) == ("failed", manifest.metrics["kl_answers"])
    assert check.value != manifest.metrics["kl_evaluation"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"prompt": "a", "expected": "b"}, {"prompt": "word " * 200}],
            r"line 2: the prompt and its answer take \d+ tokens",
        ),
        (
            [{"messages": [{"role": "assistant", "content": "b"}]}],
            "line 1: the row has an answer and no prompt",
        ),
        (
            [{"messages": [SYSTEM, {"role": "agent", "content": "b"}]}],
            "role is 'agent', so it is no",
        ),
        ([{"prompt": "a"}] * 10_001, "limit of 10,000 rows"),
        ([{"messages": chat("hall")}], "line 1: the model's chat template leaves out tool_calls"),
    ],
    ids=["long", "no prompt", "role", "many", "calls"],
)
def test_rows_that_cannot_be_asked(tmp_path, rows, message):
    save_tokenizer(tmp_path)
    file = RowFile(write(tmp_path / "rows.jsonl", rows))
    with pytest.raises(InputError, match=message):
        list(questions(file, Tokenizer(tmp_path), 128))


def test_a_row_that_is_too_long_is_refused_by_the_first_stage(untuned, tmp_path):
    plan = planned(untuned, task=write(tmp_path / "rows.jsonl", [{"prompt": "word " * 200}]))
    with pytest.raises(InputError, match="line 1: the prompt and its answer take"):
        run_stage(plan.stages[0], plan, Workspace.open())


@pytest.mark.parametrize(
    "keys",
    [
        {"gates": {"min_task_score": 0.5}},
        {"gates": {"max_task_drop": 0}},
        {"gates": {"max_evaluation_kl": 0.5}},
        {"targets": {"to": "out", "max_task_regression": 0}},
    ],
)
def test_a_limit_with_no_rows_to_judge_is_refused(untuned, keys):
    with pytest.raises(InputError, match=r"has no (task|evaluation) file"):
        planned(untuned, **keys)


def test_compare(tuned, untuned, task):
    first, second = build(tuned, task=task), lowered(untuned)
    found = edgeproof.compare(first.folder, second, task=task)
    assert (found.rows, found.scoring, found.agreement, found.drop) == (4, "whole", 0, 1)
    assert [side.metrics["task_score"] for side in (found.first, found.second)] == [1, 0]
    assert found.first.metrics["size_mb"] == first.manifest.metrics["size_mb"]
    assert found.differing[1].answers[0] == '<call>{"name": "dim", "arguments": {"r": "po"}}'


def test_a_live_release_with_no_score_answers_the_rows_before_it_is_replaced(
    tuned, untuned, task, tmp_path
):
    place = edgeproof.publish_folder(build(tuned).folder, tmp_path)
    worse, before = build(untuned).folder, contents(tmp_path)
    with pytest.raises(InputError, match="Give the task"):
        edgeproof.publish_folder(worse, tmp_path, max_task_regression=0.5)
    with pytest.raises(PublishError, match=r"it scores 100.0% on the task, and the new one 0.0%"):
        edgeproof.publish_folder(worse, tmp_path, max_task_regression=0.5, task=task, force=True)
    assert contents(tmp_path) == before
    assert [row.location for row in edgeproof.releases(tmp_path)] == [place]


def test_a_run_keeps_the_better_release_and_does_not_undo_a_rollback(tuned, task, tmp_path):
    model, out = shutil.copytree(tuned, tmp_path / "caller"), tmp_path / "out"

    def run(allowed, force=False):
        target = {"to": str(out), "max_task_regression": allowed}
        keys = {"models": model, "recipes": "xnnpack-fp32", "context": 128, "task": task}
        pipeline = document.validate(Pipeline, keys | {"targets": target})
        return run_here(Matrix(pipeline, force=force))[0].result()

    (good,) = run(0).published
    assert (good.state, run(0).published) == ("published", (good.but(state="unchanged"),))
    taught(ROOMS[:2], model)
    assert "it scores 100.0% on the task, and the new one 50.0%" in run(0.25).reason
    (bad,) = run(1).published
    edgeproof.rollback(out)
    rerun = run(1)
    assert (rerun.status, rerun.published) == ("passed", (good.but(state="held back"),))
    rows = [(row.release, row.state, row.metrics["task_score"]) for row in edgeproof.releases(out)]
    assert rows == [(good.release, "live", 1), (bad.release, "held back", 0.5)]
    assert run(1, force=True).published[0].state == "published"
