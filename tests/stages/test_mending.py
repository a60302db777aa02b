"""A failed gate is mended, on real files in their runtimes."""

import json
import random
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.cli import display
from edgeproof.errors import InputError
from edgeproof.records.evidence import Evidence
from edgeproof.records.manifest import Quantization
from edgeproof.records.task import ANSWERS, Answers, Said
from edgeproof.stages.execute import run_stage
from edgeproof.stages.mending.search import Search, left_to_run, recalled
from edgeproof.stages.package import package
from edgeproof.stages.records import EVIDENCE, QUANTIZATION
from edgeproof.stages.steps.calibrate import ROWS
from edgeproof.workspace import Workspace
from tests.jobs import planned
from tests.models import save, tiny_model
from tests.trained import trained_model

pytestmark = pytest.mark.in_process

PLAIN = {"base": "xnnpack-8da8w", "methods": []}
FOUR = {"base": "xnnpack-8da4w", "calibration_tokens": 1024}


def searched(model, recipe, tamper=lambda entry: entry, **settings):
    """The packaged outcome, and the stages in the order that they were asked for."""
    plan = planned(model, recipe, **settings)
    workspace = Workspace.open()
    asked = []

    def run_stages(plan, stages):
        asked.extend(stages)
        return [tamper(run_stage(stage, plan, workspace)) for stage in stages]

    made = Search(plan, workspace, run_stages).result()
    return package(made.plan, made.outcome, workspace), asked


def failing(stage, folder, entry, name="top-1", times=None):
    """The entry, or for this stage a copy in which one check's figure is far too low."""
    if entry.stage != stage or times == []:
        return entry
    if times:
        times.pop()
    evidence = Evidence.read(entry.folder / EVIDENCE)
    lowered = [m.but(value=0.6) if m.name.startswith(name) else m for m in evidence.measurements]
    copy = folder / entry.key
    copy.mkdir(exist_ok=True)
    evidence.but(measurements=tuple(lowered)).write(copy / EVIDENCE)
    return entry.but(folder=copy)


def quantization_of(plan):
    stages = [stage for stage in plan.stages if stage in ("export", "calibrate", "quantize")]
    entries = [run_stage(stage, plan, Workspace.open()) for stage in stages]
    return Quantization.read(entries[-1].folder / QUANTIZATION)


@pytest.fixture(scope="module")
def spiked(tmp_path_factory):
    """As in GPT-2, one of the head's inputs is hundreds of times the rest."""
    model = tiny_model("llama", tie_word_embeddings=False)
    model.lm_head.weight.data[:, 5] = 2**-10
    model.model.norm.weight.data[5] = 400
    return save(model, tmp_path_factory.mktemp("models") / "spiked")


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    return save(trained_model(), tmp_path_factory.mktemp("models") / "learnt")


@pytest.fixture(scope="module")
def mended(spiked):
    return searched(spiked, PLAIN)


def test_a_failed_gate_is_mended_within_the_same_limits(mended, spiked):
    outcome, stages = mended
    first, last = outcome.manifest.attempts
    assert (outcome.status, first.status, last.status) == ("passed", "failed", "passed")
    assert (first.remedy, first.changes, first.final) == (None, {}, False)
    assert last.final
    assert "rotate" in last.changes["methods"]
    assert last.metrics["kl"] < 0.05 < first.metrics["kl"]
    assert outcome.manifest.changed_limits == {}
    assert outcome.manifest.recipe["name"] == "xnnpack-8da8w"
    counts = {stage: stages.count(stage) for stage in ("export", "reference", "lower", "runtime")}
    assert counts == {"export": 1, "reference": 1, "lower": 2, "runtime": 1}
    assert stages[-1] == "kept-apart"
    assert "mean KL on probes kept apart" in (outcome.folder / "README.md").read_text()


def test_the_terminal_shows_each_attempt_and_the_final_recipe(mended, capsys):
    assert display.results([mended[0].result()], as_json=False) == 0
    shown = capsys.readouterr().out
    assert "attempt 1, as given: failed, MB" in shown
    assert "attempt 2, rotation" in shown
    assert f"final recipe: {mended[0].recipe_file}" in shown


def test_the_saved_recipe_gives_the_same_file_at_once(mended, spiked):
    outcome = mended[0]
    again, _ = searched(spiked, str(outcome.recipe_file))
    assert (again.status, again.manifest.attempts, again.cached) == ("passed", (), True)
    assert again.manifest.files["model.pte"] == outcome.manifest.files["model.pte"]
    assert outcome.recipe_file.name not in outcome.manifest.files


def test_a_mended_job_is_cached_whole(mended, spiked):
    plan = planned(spiked, PLAIN)
    assert left_to_run(plan, Workspace.open()) == ()
    outcome = recalled(plan, Workspace.open()).outcome
    assert outcome.cached
    assert outcome.manifest.attempts == mended[0].manifest.attempts


def test_with_no_attempts_it_fails_once_and_says_what_to_do(mended, spiked):
    outcome, _ = searched(spiked, PLAIN, attempts=0)
    result = outcome.result()
    assert (result.status, result.attempts, result.recipe_file) == ("failed", (), None)
    assert result.reason.count("max_kl") == 1
    assert result.reason.endswith("which fails long-context and generation too")
    assert result.advice.text == (
        "That limit is the default of the 8bit budget. Nothing was published. "
        "Let it try the remedies that its format has."
    )
    assert "--attempts" not in result.advice.command


def test_the_probes_kept_apart_give_the_verdict_and_steer_nothing(mended, spiked, tmp_path):
    outcome, stages = searched(spiked, PLAIN, partial(failing, "kept-apart", tmp_path))
    assert outcome.manifest.reason.startswith("parity: top-1 agreement on probes kept apart is 0.6")
    assert (stages.count("kept-apart"), len(outcome.manifest.attempts)) == (1, 2)
    assert outcome.recipe_file is None


@pytest.mark.parametrize(("recipe", "how"), [("gguf-q8", "fp16"), ("onnx-q8", "floating point")])
def test_outliers_at_the_head_are_mended_before_lowering(spiked, recipe, how):
    plan = planned(spiked, recipe)
    note = quantization_of(plan).note
    wanted = ("reference", "lower", "parity")
    entries = {stage: run_stage(stage, plan, Workspace.open()) for stage in wanted}
    assert note.startswith("The head's input has outliers")
    assert note.endswith(f"in {how}.")
    assert Evidence.read(entries["parity"].folder / EVIDENCE).metrics["kl"] < 0.01


def test_the_quantiser_aims_at_the_jobs_own_gates(learnt):
    def held_out_kl(**gates):
        return quantization_of(planned(learnt, FOUR, gates=gates)).held_out_kl

    limit = held_out_kl() / 2
    assert held_out_kl(max_kl=limit) < limit
    loosened = planned(learnt, FOUR, gates={"max_kl": 1})
    assert loosened.stage_keys == planned(learnt, FOUR).stage_keys


def test_more_bits_go_where_the_error_is(learnt, tmp_path):
    outcome, _ = searched(learnt, FOUR, partial(failing, "parity", tmp_path, times=[1]))
    first, last = outcome.manifest.attempts
    assert (outcome.status, last.remedy) == ("passed", "more bits where the error is")
    assert last.metrics["bits_per_weight"] > first.metrics["bits_per_weight"] + 1
    assert last.metrics["kl"] < 0.6 * first.metrics["kl"]


def test_a_figure_near_its_limit_is_decided_on_longer_probes(mended, spiked):
    clear, stages = mended
    assert "longer-probes" not in stages
    short = clear.manifest.metrics
    near, _ = searched(
        spiked, str(clear.recipe_file), gates={"min_top1": short["top1"]}, attempts=0
    )
    long = near.manifest.metrics
    assert long["parity_tokens"] > 3.9 * short["parity_tokens"]
    assert long["kl_first"] == short["kl"] != long["kl"]
    (check,) = (each for each in near.manifest.checks if each.key == "min_top1")
    assert check.value == long["top1"]


def write_rows(path, count, seed):
    chance = random.Random(seed)
    rows = []
    for index in range(count):
        room = chance.choice(["attic", "porch", "cellar", "hall"])
        rows.append({"prompt": f"{seed}{index} {room}", "answer": room[:2].upper()})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A model that has learnt one task, and a file of other rows of it."""
    folder = tmp_path_factory.mktemp("narrow")
    model = tiny_model("llama")
    tokenizer = Tokenizer(save(model, folder / "rooms"))
    chats = [
        [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["answer"]},
        ]
        for row in write_rows(folder / "train.jsonl", 400, seed=1)
    ]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    texts = [tokenizer.chat(chat, answer=False) for chat in chats]
    for step in range(100):
        batch = [torch.tensor(text) for text in texts[step % 25 :: 25]]
        labels = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
        optimizer.zero_grad()
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
    write_rows(folder / "test.jsonl", 100, seed=2)
    return save(model, folder / "rooms"), folder / "test.jsonl"


def test_a_narrow_model_is_judged_on_its_task_only_if_the_user_says_so(narrow):
    model, task = narrow
    recipe = {"base": "xnnpack-8da4w", "methods": [], "bits_per_weight": 4.5}
    recipe["calibration_tokens"] = 512
    settings = {"task": task, "attempts": 0, "gates": {"max_kl": 0.02}}
    general, _ = searched(model, recipe, **settings)
    assert general.manifest.reason.startswith("parity: mean KL is")
    assert general.passes_task_budget
    assert "--budget task" in general.advice.command
    assert general.advice.text.startswith("That limit is your own: the default is 0.2.")

    alone, _ = searched(model, recipe | {"budget": "task"}, **settings)
    assert (alone.status, alone.cached) == ("passed", True)
    metrics = alone.manifest.metrics
    assert metrics["kl_task"] < 0.02 < metrics["kl"]
    assert metrics["task_score"] > 0.9
    assert "**It is proven for one task alone.**" in (alone.folder / "README.md").read_text()

    plan = planned(model, recipe | {"budget": "task"}, **settings)
    strict = plan.job.but(gates=plan.job.gates.but(max_kl=metrics["kl_task"] / 2))
    too_far = recalled(plan.but(job=strict), Workspace.open())
    assert "mean KL on the task's rows" in too_far.manifest.reason


def test_the_task_judges_the_first_file_and_the_last_and_steers_nothing(narrow, tmp_path):
    model, task = narrow
    spoiled = []

    def forget_once(entry):
        if entry.stage != "task" or spoiled:
            return entry
        spoiled.append(shutil.copytree(entry.folder, tmp_path / "task"))
        answers = Answers.read(entry.folder / ANSWERS)
        rows = [row.but(answer=Said(text="no", content="no")) for row in answers.rows[:20]]
        answers.but(rows=(*rows, *answers.rows[20:])).write(spoiled[0] / ANSWERS)
        return entry.but(folder=spoiled[0])

    outcome, stages = searched(model, FOUR, forget_once, task=task)
    first, *_, last = outcome.manifest.attempts
    assert first.reason.startswith("task: drop in task score")
    assert (outcome.status, stages.count("task"), last.final) == ("passed", 2, True)
    assert last.metrics["kl"] < first.metrics["kl"] / 2


def test_own_samples_make_up_every_other_calibration_row(narrow):
    model, task = narrow

    def rows(**keys):
        plan = planned(model, FOUR | keys)
        return load_file(run_stage("calibrate", plan, Workspace.open()).folder / ROWS)["rows"]

    mixed = rows(calibration=task, own_samples=True)
    assert torch.equal(mixed[0::2], rows(calibration=task, calibration_tokens=512))
    assert torch.equal(mixed[1::2], rows(calibration_tokens=512))


def test_the_task_budget_needs_enough_rows(narrow, tmp_path):
    model, task = narrow
    recipe = {"base": "xnnpack-8da8w", "budget": "task"}
    write_rows(tmp_path / "few.jsonl", 99, seed=3)
    with pytest.raises(InputError, match=r"has none\. Give 100 or more with --task"):
        planned(model, recipe)
    with pytest.raises(InputError, match=r"needs 100 rows .* has 99"):
        planned(model, recipe, task=tmp_path / "few.jsonl")
    with pytest.raises(InputError, match="needs 150 rows"):
        planned(model, recipe, task=task, gates={"max_task_drop": 0.02})
