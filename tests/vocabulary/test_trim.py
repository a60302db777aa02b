"""The trimmed checkpoint is the original on the kept tokens, and its gate fails when it is not."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import edgeproof
from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks import trimming
from edgeproof.checks import vocabulary as gate
from edgeproof.checks.probes import passage
from edgeproof.checks.tokenizer import check_tokenizer
from edgeproof.checks.verdict import judge
from edgeproof.config.gates import BUDGETS
from edgeproof.config.languages import LANGUAGES
from edgeproof.errors import InputError
from edgeproof.formats.executorch.running.native_tokenizer import run_native
from edgeproof.formats.executorch.writing.tokenizer import for_runner
from edgeproof.kinds import KINDS, TEXT_GENERATION
from edgeproof.records.evidence import Evidence
from edgeproof.records.manifest import MANIFEST
from edgeproof.stages.execute import run_stage, stages_to_run
from edgeproof.stages.footprint import file_mb
from edgeproof.stages.records import StageInput
from edgeproof.stages.steps import trim as stages
from edgeproof.stages.steps.source import checkpoint_of as checkpoint_of_stage
from edgeproof.vocabulary import choice
from edgeproof.vocabulary.shipped import trimmed_size
from tests.jobs import build, planned
from tests.vocabularies import checkpoint_of, edit, with_sentencepiece
from tests.vocabulary.kinds import SIZE, TEXT, model_for, save

pytestmark = pytest.mark.in_process
KEPT = 416


@pytest.fixture(autouse=True)
def _little_text(monkeypatch):
    monkeypatch.setattr(choice, "PREDICTED", 32)
    monkeypatch.setattr(trimming, "TOKENS", 64)


def trimmed(source, scratch, size=KEPT, recipe=None, **settings):
    """The stage's input and its folder, made in this process."""
    plan = planned(source, {"base": "pt2", "vocabulary": size} | (recipe or {}), **settings)
    folder = scratch / "trimmed"
    given = StageInput(stage="trim", plan=plan, inputs={"trim": folder}, tools=scratch)
    folder.mkdir()
    with torch.no_grad():
        stages.trim(given, folder)
    return given, folder


def evidence_of(given):
    stages.judge_vocabulary(given, given.tools)
    return Evidence.read(given.tools / "evidence.json")


def failures(given):
    return {each.name for each in evidence_of(given).measurements if each.status == "failed"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(model_for("llama"), tmp_path_factory.mktemp("models") / "whole")


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("gemma4", "byte fallback", {"vocab_size_per_layer_input": SIZE + 16}),
        ("gemma3n", "byte fallback", {"vocab_size_per_layer_input": SIZE + 2}),
        ("gpt2", "ignore_merges", {}),
        ("phi", "unigram", {}),  # Its head has a bias.
    ],
)
def test_stock_transformers_gives_the_originals_logits(family, kind, changes, tmp_path):
    whole = save(model_for(family, kind, **changes).bfloat16(), tmp_path / "whole", kind)
    given, folder = trimmed(whole, tmp_path)
    assert not failures(given)
    before, after = (AutoTokenizer.from_pretrained(each) for each in (whole, folder))
    old = torch.tensor(before.convert_tokens_to_ids(after.convert_ids_to_tokens(range(KEPT))))
    tokens = torch.tensor([after.encode(passage("essay")[:300], add_special_tokens=False)])
    large, small = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (whole, folder)
    )
    with torch.no_grad():
        torch.testing.assert_close(small(tokens).logits, large(old[tokens]).logits[..., old])
    assert (len(after), small.config.eos_token_id) == (KEPT, after.eos_token_id)
    assert small.generation_config.bos_token_id == after.encode("a")[0] != before.bos_token_id
    stored, original = (load_file(each / "model.safetensors") for each in (folder, whole))
    assert stored.keys() == original.keys()
    assert {tensor.dtype for tensor in stored.values()} == {torch.bfloat16}


def test_a_sentencepiece_file_does_not_ship_and_a_token_past_the_table_does(tiny, tmp_path):
    whole = with_sentencepiece(tiny("llama"), tmp_path / "whole")
    added = {f"<extra{at}>": at for at in range(380, 385)}
    (whole / "added_tokens.json").write_text(json.dumps(added))
    given, folder = trimmed(whole, tmp_path, 360)
    assert not {"tokenizer.model", "added_tokens.json"} & {path.name for path in folder.iterdir()}
    assert read_json(folder / "config.json")["vocab_size"] == 360
    assert Tokenizer(folder).encode("<extra383><extra384>") == [359, 360]
    assert not failures(given)
    checkpoint = checkpoint_of_stage(given)
    for reference, status in ((checkpoint, "passed"), (given.plan.checkpoint, "failed")):
        assert check_tokenizer(folder, reference).measurements[0].status == status


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback"])
def test_executorchs_tokenizer_spells_cut_words_alike(kind, tmp_path):
    _, folder = trimmed(save(model_for("llama", kind), tmp_path / "whole", kind), tmp_path)
    texts = [line for text in TEXT for line in text.splitlines()]
    with for_runner(Tokenizer(folder)) as shipped:
        assert run_native(shipped.path, texts, [])[0] == [*map(Tokenizer(folder).encode, texts)]


def loss_and_logits(model, tokenizer, text):
    """In stock transformers: the text's total loss, and the logits that predict its tokens."""
    tokens = torch.tensor([tokenizer.plain(text)])
    output = model(tokens, labels=tokens)
    return output.loss.item() * (tokens.numel() - 1), output.logits[0, :-1]


def test_only_calibration_chooses_tokens_and_the_other_files_judge_them(source, tmp_path):
    own, other = tmp_path / "own.txt", tmp_path / "other.txt"
    own.write_text(TEXT[-1], encoding="utf-8")
    text = TEXT[1][:80].strip()
    other.write_text(text, encoding="utf-8")
    recipe = {"calibration": own}
    given, folder = trimmed(source, tmp_path, recipe=recipe, evaluation=other, task=other)
    evidence = evidence_of(given)
    metrics = evidence.metrics
    before, after = Tokenizer(source), Tokenizer(folder)
    assert metrics["length_ratio_calibration"] == 1
    ratio = len(after.encode(text)) / len(before.encode(text))
    assert metrics["length_ratio_evaluation"] == metrics["length_ratio_task"] == ratio > 1

    whole_loss, logits = loss_and_logits(model_for("llama"), before, text)
    trimmed_loss, _ = loss_and_logits(AutoModelForCausalLM.from_pretrained(folder), after, text)
    kept = [before.backend.token_to_id(token) for token in after.backend.get_vocab()]
    cut = 1 - logits.softmax(-1)[:, kept].sum(-1).mean().item()
    assert metrics["cut_probability_task"] == pytest.approx(cut, abs=1e-4)
    assert metrics["vocabulary_loss_task"] == pytest.approx(trimmed_loss / whole_loss - 1, abs=1e-4)
    assert metrics["vocabulary_loss"] == metrics["vocabulary_loss_task"]
    checks = [judge(each, BUDGETS["fp32"]) for each in evidence.measurements if each.limit]
    assert {
        check.name.removeprefix("loss that trimming adds on "): check.status for check in checks
    } == {
        "the task text": "failed",
        "the evaluation text": "failed",
        "the calibration text": "passed",
    }


def test_the_loss_is_limited_in_each_language_that_is_named(source, tmp_path):
    given, _ = trimmed(source, tmp_path, recipe={"languages": "fr, ru"})
    names = [each.name for each in evidence_of(given).measurements if each.limit]
    assert [name.split()[-1] for name in names] == ["French", "Russian"]
    for language in LANGUAGES:
        assert not set(choice.held_out_text(language)) & set(choice.built_in_text(language))


def test_a_row_that_no_longer_fits_is_refused_before_the_export(source, tmp_path):
    (task := tmp_path / "task.txt").write_text(TEXT[-2], encoding="utf-8")
    context = len(Tokenizer(source).chat([{"role": "user", "content": TEXT[-2]}])) + 1
    given, _ = trimmed(source, tmp_path, task=task, context=max(128, context))
    with pytest.raises(InputError, match=r"With the smaller vocabulary, .*task.txt, line 1"):
        evidence_of(given)


def test_another_choice_of_tokens_outdates_what_was_made_from_the_first(
    source, workspace, monkeypatch
):
    plan = planned(source, {"base": "pt2", "vocabulary": KEPT})
    for stage in ("trim", "export"):
        run_stage(stage, plan, workspace)
    assert "export" not in stages_to_run(plan, workspace)
    workspace.discard("trim", plan.stage_keys["trim"])
    monkeypatch.setattr(stages, "ranked", lambda *_: range(SIZE))
    run_stage("trim", plan, workspace)
    assert "export" in stages_to_run(plan, workspace)


def roll_the_head(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].roll(1, 0)
    save_file(tensors, folder / "model.safetensors")


def drop_a_merge(folder):
    model = read_json(folder / "tokenizer.json")["model"]
    edit(folder / "tokenizer.json", model=model | {"merges": model["merges"][1:]})


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (roll_the_head, gate.LOGITS),
        (drop_a_merge, gate.MADE),
        (lambda folder: edit(folder / "tokenizer.json", decoder=None), gate.DECODES),
        (lambda folder: edit(folder / "generation_config.json", eos_token_id=7), gate.ENDS),
    ],
)
def test_each_check_can_fail(source, tmp_path, fault, check):
    given, folder = trimmed(source, tmp_path)
    fault(folder)
    assert failures(given) == {check}


def test_what_a_choice_depends_on(source, tmp_path):
    (rows := tmp_path / "rows.txt").write_text("Name a colour.\n")

    def keys(recipe, **settings):
        return planned(source, {"base": "pt2"} | recipe, **settings).stage_keys

    few = {"vocabulary": KEPT}
    assert keys(few)["trim"] == keys(few | {"base": "awq"}, evaluation=rows)["trim"]
    others = [keys(few | {"languages": "fr"}), keys(few | {"calibration": rows})]
    assert len({each["lower"] for each in (keys({}), keys(few), *others)}) == 4
    assert keys(few, task=rows)["lower"] == keys(few)["lower"]
    assert keys(few, task=rows)["answers"] == keys({}, task=rows)["answers"]
    ample = planned(source, {"base": "pt2", "vocabulary": 1000})
    assert ample.stage_keys == keys({})
    assert ample.warnings == ("whole has no more than 1,000 tokens, so all are kept.",)


def test_the_predicted_file_is_smaller_by_the_rows_that_were_cut(source):
    plans = (planned(source, {"base": "pt2", "vocabulary": size}) for size in (None, KEPT))
    whole, few = (file_mb(plan.checkpoint, plan.job.recipe, "direct") for plan in plans)
    cut = read_json(source / "config.json")["vocab_size"] - KEPT
    assert whole - few == pytest.approx(2 * 4 * 64 * cut / 1e6, rel=0.02)


def test_from_a_recipe_to_verify(source, tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, TEXT_GENERATION.name, replace(TEXT_GENERATION, gates=("parity",)))
    (task := tmp_path / "task.txt").write_text("Name a colour.\n")
    recipe = {"base": "xnnpack-fp32", "vocabulary": KEPT}
    outcome = build(source, recipe, task=task)
    # A random model's answer is full of tokens that were cut, and the original can say them.
    failed = [check.gate for check in outcome.manifest.checks if check.status == "failed"]
    assert failed[-1] == "task"
    assert outcome.manifest.metrics["task_agreement"] == 0
    card = (outcome.folder / "README.md").read_text(encoding="utf-8")
    assert f"ids have changed.** It keeps {KEPT} of" in card
    loss = f"{outcome.manifest.metrics['vocabulary_loss_task']:+.1%}"
    assert f"| the task's rows | {loss} |" in card
    assert f'"Loss">{loss}</td>' in outcome.report.read_text(encoding="utf-8")

    folder = shutil.copytree(outcome.folder, tmp_path / "artifact")
    verified = edgeproof.verify(folder, source)
    assert (verified.reason, verified.metrics["vocabulary"]) == (None, KEPT)

    (folder / MANIFEST).unlink()
    assert trimmed_size(folder, None, checkpoint_of(source))
    assert not trimmed_size(source, None, checkpoint_of(source))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"trimmed vocabulary and no tokenizer\.json"):
        trimmed_size(folder, outcome.manifest, checkpoint_of(source))
