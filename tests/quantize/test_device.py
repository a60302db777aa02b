from contextlib import nullcontext

import pytest
import torch

from edgeproof.checkpoint.device import check_device, choose_device, on_device, or_on_cpu
from edgeproof.checkpoint.sampling import continue_texts
from edgeproof.checkpoint.widen import widen_on_use
from edgeproof.checks.decoding import greedy
from edgeproof.checks.original import TransformersRunner, final_states
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.quantize import coupling
from edgeproof.quantize.model import quantize_model
from edgeproof.stages import compute
from edgeproof.stages.execute import run_stage
from tests.jobs import planned, random_tokens
from tests.models import tiny_model
from tests.quantize import other_device
from tests.quantize.networks import network_of


def here_and_elsewhere(work, prepare=lambda model: model, **shape):
    results = []
    for device, available in (("cpu", nullcontext), (other_device.NAME, other_device.available)):
        model = tiny_model("qwen2", num_hidden_layers=1, **shape).requires_grad_(False)
        widen_on_use(model)
        prepared = prepare(model)
        with torch.no_grad(), available(), on_device(model, device):
            assert model.device.type == torch.ones(1).device.type == device
            results.append(work(prepared))
    return results


def test_the_other_device_refuses_what_a_gpu_would():
    with other_device.available():
        there = torch.ones(2, device=other_device.NAME)
        assert (there + there).tolist() == [2, 2]
        with pytest.raises(AssertionError, match="add"):
            there + torch.ones(2)
        with pytest.raises((TypeError, RuntimeError)):
            there.numpy()


@pytest.mark.parametrize(
    ("base", "method", "route"),
    [("xnnpack-8da4w", "rotate", "second"), ("gguf-q4", "awq", "direct")],
)
def test_another_device_quantises_as_the_cpu_does(tmp_path, monkeypatch, base, method, route):
    monkeypatch.setattr(coupling, "TURNS", 2)  # Each operator is slow on the other device.
    keys = {"base": base, "methods": [method, "gptq"], "bits_per_weight": 5.25}
    recipe = Recipe.model_validate(keys | {"route": route})
    rows = torch.tensor(random_tokens(96)).view(3, 32)
    here, elsewhere = here_and_elsewhere(
        lambda network: quantize_model(network, recipe, rows),
        lambda model: network_of(model, recipe, tmp_path),
        hidden_size=32,
        intermediate_size=32,
    )
    assert elsewhere.held_out_kl == pytest.approx(here.held_out_kl, rel=0.25)


def test_the_original_writes_the_same_on_another_device():
    def work(model):
        return (
            continue_texts(model, [[2, 9], [2, 11, 12]], 6, seed=0).tolist(),
            greedy(TransformersRunner(model, 16, []), [2, 9], [], 3),
            pytest.approx(final_states(model, [2, 9])[-1].tolist(), abs=1e-4),
        )

    here, elsewhere = here_and_elsewhere(work)
    assert here[:2] == elsewhere[:2]
    assert here[2] == elsewhere[2].expected


@pytest.mark.parametrize(
    ("free_gb", "chosen"), [([], "cpu"), ([9], "cpu"), ([9, 24, 16], "cuda:1")]
)
def test_auto_takes_the_freest_gpu_if_the_model_fits(monkeypatch, free_gb, chosen):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free_gb))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (free_gb[index] * 1e9, 8e10))
    assert choose_device("auto", 8 * 10**9) == chosen
    with pytest.raises(InputError, match="device: cuda:3 was asked for, and torch finds"):
        check_device("cuda:3")


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("full"), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")],
)
def test_only_auto_returns_to_the_cpu_when_the_gpu_is_full(error):
    tried = []

    def work(device):
        tried.append(device)
        if device != "cpu":
            raise error

    or_on_cpu(work, "auto")
    assert tried == ["auto", "cpu"]
    with pytest.raises(InputError, match="cuda:1 ran out of memory"):
        or_on_cpu(work, "cuda:1")


@pytest.mark.in_process
def test_a_stage_that_fills_the_gpu_starts_again_in_an_empty_folder(tiny, workspace, monkeypatch):
    def export(given, folder):
        (folder / given.plan.job.device).touch()
        assert not torch.backends.cudnn.allow_tf32
        if given.plan.job.device == "auto":
            raise torch.OutOfMemoryError("full")

    monkeypatch.setitem(compute.FUNCTIONS, "export", export)
    entry = run_stage("export", planned(tiny()), workspace)
    assert [path.name for path in entry.folder.iterdir()] == ["cpu"]
    workspace.discard("export", entry.folder.name)
