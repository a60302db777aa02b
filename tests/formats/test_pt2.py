import zipfile

import pytest
import torch

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.errors import RunnerError
from edgeproof.formats.interface import Subject
from edgeproof.formats.pt2.format import Pt2Runner, check_runtime, load
from tests.jobs import (
    assert_ring_refuses,
    build,
    largest_kl,
    largest_kl_with_returns,
    lowered,
    random_tokens,
)
from tests.models import FAMILIES, tiny_model

pytestmark = pytest.mark.in_process


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers_in_steps_of_any_size(tiny, family):
    runner = load(lowered(tiny(family), "pt2") / "model.pt2", 128)
    for seed, steps in enumerate(([128], [3, 50, 1, 1, 7, 16, 17])):
        assert largest_kl(runner, tiny_model(family), random_tokens(128, seed), steps) < 1e-9
    assert largest_kl_with_returns(runner, tiny_model(family), [1, 40, 1, 17]) < 1e-9


def test_a_ring_cache_is_exact_and_refuses_a_return_that_it_cannot_serve(tiny):
    runner = load(lowered(tiny(), {"base": "pt2", "ring_cache": True}) / "model.pt2", 128)
    assert largest_kl(runner, tiny_model(), random_tokens(128), [3, 50, 1, 1, 7, 16, 17]) < 1e-9
    assert_ring_refuses(runner, tiny_model())


def test_another_answer_in_plain_torch_fails(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Pt2Runner, "feed", lambda self, tokens: torch.ones(1, 384))
    file = lowered(tiny(), "pt2") / "model.pt2"
    (check,) = check_runtime(Subject(file, 128, Tokenizer(tiny()), None, tmp_path)).measurements
    assert (check.status, check.detail.partition(", not ")[2]) == ("failed", str([0] * 16))


@pytest.mark.in_children
def test_passes_in_plain_torch_and_names_no_path(tiny):
    outcome = build(tiny(), "pt2")
    assert outcome.status == "passed", outcome.manifest.reason
    with zipfile.ZipFile(outcome.folder / "model.pt2") as archive:
        assert not any(b"evaluate.py" in archive.read(name) for name in archive.namelist())


def test_a_pickle_in_the_archive_is_not_loaded(tmp_path):
    program = torch.export.export(torch.nn.Identity(), (torch.ones(1),))
    torch.export.save(program, tmp_path / "model.pt2")
    with pytest.raises(RunnerError, match="pickled"):
        load(tmp_path / "model.pt2", 128)
