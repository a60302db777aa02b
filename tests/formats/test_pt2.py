import zipfile

import pytest
import torch

from edgeproof.errors import RunnerError
from edgeproof.formats.pt2.format import load
from tests.jobs import build, largest_kl, lowered, random_tokens
from tests.models import FAMILIES, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers_in_steps_of_any_size(tiny, family):
    runner = load(lowered(tiny(family), "pt2") / "model.pt2", 128)
    for seed, steps in enumerate(([128], [3, 50, 1, 1, 7, 16, 17])):
        assert largest_kl(runner, tiny_model(family), random_tokens(128, seed), steps) < 1e-9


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
