"""`vocabulary: auto` keeps the tokens that pay for their bytes, and what its gate needs."""

import re
import shutil
from dataclasses import replace

import pytest

import edgeproof
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.trimming import Side
from edgeproof.config.options import pipeline_of
from edgeproof.errors import InputError, UnmetLimit
from edgeproof.kinds import KINDS, TEXT_GENERATION
from edgeproof.records.manifest import Candidate
from edgeproof.stages.footprint import size_model
from edgeproof.stages.steps.balance import choose_size
from edgeproof.vocabulary.choice import built_in_text, choose
from edgeproof.vocabulary.loss import entry_sizes, kept_at, trimming_losses
from edgeproof.vocabulary.pieces import Pieces
from tests.jobs import build, planned
from tests.vocabulary.kinds import model_for, save

pytestmark = pytest.mark.in_process
CANDIDATES = [
    Candidate(tokens=1000, loss=0.02, loss_share=0.09, rounding_kl=0.01, least_mb=50),
    Candidate(tokens=2000, loss=0.06, loss_share=0.03, rounding_kl=0.06, least_mb=60.01),
    Candidate(tokens=4000, loss=0.02, loss_share=0.008, rounding_kl=0.08, least_mb=70),
    Candidate(tokens=8000, loss=0.01, loss_share=0.004, rounding_kl=0.12, least_mb=80),
    Candidate(tokens=9000, loss=0, loss_share=0, rounding_kl=None, least_mb=90),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(model_for("llama"), tmp_path_factory.mktemp("models") / "whole")


def chosen(candidates=CANDIDATES, gate_share=lambda tokens: 0, **options):
    (job,) = pipeline_of("org/model", "xnnpack-8da4w", vocabulary="auto", **options).jobs()
    return choose_size(candidates, job, gate_share).tokens


def test_the_least_total_loss_is_chosen_among_those_that_are_safe():
    assert chosen(max_size=85) == 4000
    assert chosen(max_size=85, gates="max_vocabulary_loss=0.2") == 1000
    assert chosen() == 4000
    assert chosen(gates="max_vocabulary_loss=0") == 9000


def test_where_none_is_safe_the_most_that_fit_are_kept_if_the_gate_would_pass_them():
    only_first = [CANDIDATES[0], *(each.but(rounding_kl=None) for each in CANDIDATES[1:])]
    assert chosen(only_first, lambda tokens: 50 / tokens, max_size=55) == 1000
    with pytest.raises(UnmetLimit, match="it needs 2,000 tokens") as refusal:
        chosen(only_first, lambda tokens: 100 / tokens, max_size=55)
    assert refusal.value.changes == {"max_size": 60.1}


def test_the_loss_is_of_the_tokens_that_a_text_needs(source):
    whole = Side(model_for("llama"), Tokenizer(source))
    pieces = Pieces(whole.tokenizer.backend)
    rows = whole.model.config.vocab_size
    french, russian = (built_in_text(language)[:1] for language in ("fr", "ru"))
    wanted = [*whole.encode(french[0]), *pieces.order()]
    entries = entry_sizes(pieces, pieces.required(), wanted, rows)
    enough = int(entries[whole.encode(french[0])].max())
    assert kept_at(entries, enough, pieces) == choose(
        pieces, pieces.required(), wanted, enough, rows
    )

    sizes = [300, enough, rows]
    served, other = (
        trimming_losses(whole, pieces, entries, sizes, texts).nats for texts in (french, russian)
    )
    assert served[0] > served[1] > served[2] == other[2] == 0
    assert other[1] > 2 * served[1]


def test_only_the_calibration_file_is_in_its_key(source, tmp_path):
    (rows := tmp_path / "rows.txt").write_text("Name a colour.\n")

    def key(recipe=None, **settings):
        recipe = {"base": "pt2", "vocabulary": "auto"} | (recipe or {})
        return planned(source, recipe, **settings).stage_keys["trim"]

    assert key(task=rows, evaluation=rows) == key() != key({"calibration": rows})
    ample = planned(source, {"base": "xnnpack-8da8w", "vocabulary": "auto", "max_size": 9})
    assert ample.warnings == ("It fits 9 MB as it is, so all tokens are kept.",)
    assert "trim" not in ample.stages


def test_from_a_limit_to_verify(source, tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, TEXT_GENERATION.name, replace(TEXT_GENERATION, gates=("parity",)))
    (own := tmp_path / "own.txt").write_text("\n".join(8 * built_in_text("fr")[:2]), "utf-8")
    recipe = {"base": "xnnpack-8da4w", "calibration": own, "calibration_tokens": 512}
    recipe["vocabulary"] = "auto"
    with pytest.raises(InputError, match="within max_vocabulary_loss") as refusal:
        build(source, recipe | {"max_size": 0.24})
    limit = float(re.search(r"--max-size (\S+)", str(refusal.value))[1])
    outcome = build(source, recipe | {"max_size": limit}, attempts=0)
    manifest = outcome.manifest
    tokens = manifest.balance.tokens
    assert tokens == manifest.metrics["vocabulary"] < manifest.metrics["vocabulary_original"]
    assert manifest.balance.candidates[-1].least_mb > limit
    assert manifest.metrics["size_mb"] < manifest.metrics["download_mb"] <= limit
    assert not [c for c in manifest.checks if c.gate == "vocabulary" and c.status != "passed"]
    assert outcome.result().notes[0].startswith(f"Kept {tokens} of 7")
    assert str(tmp_path) not in manifest.model_dump_json()

    verified = edgeproof.verify(shutil.copytree(outcome.folder, tmp_path / "artifact"), source)
    assert verified.metrics["vocabulary"] == tokens
    assert verified.metrics["kl"] == manifest.metrics["kl"]


def test_on_the_users_text_a_matrix_may_give_up_its_groups_scales(tmp_path):
    (own := tmp_path / "own.txt").write_text("Name a colour.\n")
    source = save(model_for("llama", intermediate_size=256), tmp_path / "whole")

    def narrowest(**keys):
        plan = planned(source, {"base": "xnnpack-8da4w", "max_size": 9} | keys)
        sizes = size_model(plan.checkpoint, plan.job.recipe, "direct", None)
        widths = {unit.first.name: unit.width for unit in sizes.units}
        return {width: sizes.narrowest[name].group_for(width) for name, width in widths.items()}

    # In a row of 64, an fp32 scale is as large as its groups' two.
    assert narrowest(vocabulary="auto", calibration=own) == {64: 32, 256: 256}
    assert narrowest(vocabulary="auto") == narrowest(calibration=own) == {64: 32, 256: 32}
