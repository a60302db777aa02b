"""A sweep, from what users write to what is published."""

import json
import sys

import pytest

import edgeproof
from edgeproof import api, cli
from edgeproof.cli.sweep import show
from edgeproof.config import document
from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import InputError
from edgeproof.flows import deployed
from edgeproof.records.manifest import read_manifest
from edgeproof.service.deploy import deployments
from edgeproof.stages.matrix import Matrix
from edgeproof.stages.sweep import spaced
from edgeproof.tracking.runs import Tracker
from edgeproof.workspace import Workspace
from tests.flows.watch import mlflow_runs, prefect_rows
from tests.models import save, tiny_model
from tests.tracking.recording import files_of, versions_of

pytestmark = pytest.mark.in_process


def matrix_of(model, **keys):
    return Matrix(document.validate(Pipeline, {"models": str(model), "context": 128} | keys))


def names(matrix):
    return [job.recipe.name for job in matrix.jobs]


@pytest.mark.parametrize(
    ("least", "most", "count", "sizes"),
    [
        (63.2, 128, 3, [64, 80, 102]),
        (95, 99, 3, [95, 97]),
        (0.1234, 0.2, 2, [0.124, 0.158]),
        (100, 90, 3, []),
        (60, 90, 0, []),
    ],
)
def test_default_sizes_are_round_and_apart(least, most, count, sizes):
    assert spaced(least, most, count) == sizes


@pytest.mark.parametrize("sizes", [[9, 8.5], "8.5, 9 MB", ["9mb", "8.5", 9], {"sizes": "9;8.5"}])
def test_named_sizes_apply_to_every_quantised_recipe(tiny, tmp_path, sizes):
    recipes = ["onnx-q4", "xnnpack-8da8w", "pt2"]
    matrix = matrix_of(tiny(), sweep=sizes, recipes=recipes, targets=str(tmp_path))
    sized = [f"{recipe}-{size}mb" for recipe in recipes[:2] for size in (8.5, 9)]
    assert names(matrix) == [*sized, "pt2"]
    assert [job.recipe.max_size for job in matrix.jobs] == [8.5, 9, 8.5, 9, None]
    assert [job.attempts for job in matrix.jobs] == [0, 0, 0, 0, 3]
    assert not any(job.targets for job in matrix.jobs)


def test_with_no_sizes_it_goes_from_the_smallest_file_to_the_recipes_own(tmp_path):
    model = save(tiny_model("llama", hidden_size=256, intermediate_size=1024), tmp_path / "wide")
    matrix = matrix_of(model, sweep=True, recipes="xnnpack-8da8w", attempts=1)
    *sized, own = matrix.jobs
    sizes = [job.recipe.max_size for job in sized]
    (usual,) = edgeproof.plan(model)
    assert len(sizes) == 3
    assert sizes == sorted(sizes)
    assert sizes[-1] < usual.size_mb
    assert (own.recipe.name, own.recipe.max_size) == ("xnnpack-8da8w", None)
    assert {job.attempts for job in matrix.jobs} == {1}
    assert not any(job.recipe.vocabulary for job in matrix.jobs)
    assert not any(getattr(plan, "error", None) for plan in matrix.planned)
    assert matrix.machine.capacity.parallel == 1
    assert names(matrix_of(model, sweep=False)) == ["xnnpack-8da8w"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sweep": "large"}, r"sweep\.sizes\[0\]"),
        ({"sweep": [0]}, "greater than 0"),
        ({"sweep": {"size": 5}}, "Did you mean sizes"),
        ({"sweep": {"points": 1000}}, "sweep.points"),
        ({"sweep": 9, "recipes": {"base": "gguf-q4", "max_size": 8}}, "9 MB is over the max_size"),
        ({"sweep": True, "models": [{"model": "a/b", "task": "a.csv"}, "c/d"]}, "different tasks"),
    ],
)
def test_a_sweep_that_cannot_be_made_is_refused(tiny, keys, message):
    with pytest.raises(InputError, match=message):
        matrix_of(tiny(), **keys)


def test_the_command_the_file_and_the_form_make_the_same_points(tiny, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(api, "_run", lambda matrix: seen.append(matrix) or [])
    monkeypatch.setattr(deployed, "Run", seen.append)
    monkeypatch.setattr(deployed, "run_matrix", lambda run: None)
    options = ["--sizes=8,9", "--vocabulary=auto", "--json"]
    monkeypatch.setattr(sys, "argv", ["edgeproof", "sweep", str(tiny()), *options])
    with pytest.raises(SystemExit):
        cli.app()
    keys = {"models": str(tiny()), "recipes": {"base": "xnnpack-8da4w", "vocabulary": "auto"}}
    (file := tmp_path / "sweep.yaml").write_text(json.dumps(keys | {"sweep": [8, 9]}))
    edgeproof.run(file)
    _, scheduled = deployments(document.read(file, Pipeline))
    deployed.run.fn(**scheduled.parameters)
    deployed.convert.fn(str(tiny()), ["xnnpack-8da4w"], vocabulary="auto", sizes="8, 9")
    assert len(seen) == 4
    assert all(matrix.jobs == seen[0].jobs for matrix in seen)
    assert [job.recipe.vocabulary for job in seen[0].jobs] == ["auto", "auto"]
    assert [each.recipe for each in edgeproof.plan(file)] == names(seen[0])
    _, scheduled = deployments(Pipeline(models="a/b", sweep=True))
    assert Pipeline(**scheduled.parameters["pipeline"]).sweep


def test_only_the_smallest_that_passes_is_published_in_its_recipes_place(tiny, tmp_path, capsys):
    """One size cannot be met, one file fails its gate, and two pass."""
    strict = {"base": "xnnpack-fp32", "name": "strict", "gates": {"max_kl": 1e-30}}
    results = edgeproof.sweep(
        tiny(),
        [strict, "xnnpack-fp32", "xnnpack-8da8w"],
        sizes=[0.001, 5],
        name="swept",
        context=128,
        to=tmp_path / "out",
    )
    assert [(each.recipe, each.status, each.chosen) for each in results] == [
        ("strict", "failed", False),
        ("xnnpack-fp32", "passed", False),
        ("xnnpack-8da8w-0.001mb", "error", False),
        ("xnnpack-8da8w-5mb", "passed", True),
    ]
    place = tmp_path / "out/swept/xnnpack-8da8w"
    assert [path.parent for path in (tmp_path / "out").glob("*/*/manifest.json")] == [place]
    assert [each.location for result in results for each in result.published] == [str(place)]
    assert read_manifest(place).recipe["max_size"] == 5
    assert "# swept, xnnpack-8da8w\n" in (place / "README.md").read_text()
    assert edgeproof.load(place).context == 128

    assert show(results, as_json=False) == 0
    headline = "tiny-gemma3 xnnpack-8da8w-5mb ("
    printed = capsys.readouterr().out
    assert headline in printed
    assert f"plots: {results[0].sweep_report}" in printed
    assert headline in results[0].sweep_report.read_text()

    workspace = Workspace.open()
    query = "select id, state_type from flow_run where name like 'Sweep of swept%'"
    ((run_id, state),) = prefect_rows(workspace.root, query)
    assert state == "COMPLETED"
    tracker = Tracker(workspace)
    parent, children = mlflow_runs(workspace.root, "prefect.flow_run_id", run_id)
    assert (parent.info.status, len(children)) == ("FINISHED", 4)
    assert files_of(tracker, parent) >= {"kl_by_size.svg", "kl_by_speed.svg"}
    tags = children["swept, xnnpack-8da8w-5mb"].data.tags
    assert (tags["chosen"], tags["published"]) == ("true", str(place))
    assert len(versions_of(tracker, "swept-xnnpack-8da8w")) == 1
    assert not versions_of(tracker, "swept-xnnpack-fp32")

    assert show(results[:1], as_json=False) == 1
    assert "No file passed." in capsys.readouterr().out
