from edgeproof.outcome import Advice
from edgeproof.publish.smallest import conclusion, smallest, succeeded
from tests.artifacts import point


def results(*outcomes):
    return [outcome.result() for outcome in outcomes]


def test_the_smallest_download_that_passed_is_chosen_and_of_equals_the_better():
    small_file = point(70, 0.78, 0.1)
    metrics = small_file.manifest.metrics | {"size_mb": 50}
    found = results(
        point(60, 0.7, 0.3, passed=False),
        point(61, 0.77, 0.1, error="MLflow failed."),
        small_file.but(manifest=small_file.manifest.but(metrics=metrics)),
        point(65, 0.76, 0.1),
        point(65, 0.77, 0.1),
    )
    assert (smallest(found), smallest(found[:2])) == (4, None)


def test_a_sweep_succeeds_with_its_choice_alone():
    failed, chosen = point(60, 0.7, 0.3, passed=False), point(65, 0.77, 0.1, chosen=True)
    assert succeeded(results(failed, chosen))
    assert not succeeded(results(failed))
    assert not succeeded(results(failed.but(chosen=None), chosen.but(chosen=None)))
    unpublished = results(chosen.but(error="The bucket refused it."), point(70, 0.78, 0.1))
    assert not succeeded(unpublished)
    assert conclusion(unpublished).advice.text.endswith("refused it. Nothing was published.")


def test_only_a_smaller_file_is_named_for_the_task_budget():
    small, large = (point(mb, 0.77, 0.3, False, passes_task_budget=True) for mb in (60, 70))
    chosen = point(65, 0.77, 0.1, chosen=True)
    (note,) = conclusion(results(small, chosen, large)).notes
    assert "8da4w-60mb (60 MB, 77.0% on the task) would pass with --budget task" in note
    assert conclusion(results(chosen, large)).notes == ()
    assert conclusion(results(small, large)).notes == (note,)


def test_with_no_pass_the_largest_file_says_what_to_do():
    advice = Advice(text="Allow a larger file.", command="edgeproof convert m --max-size 84")
    found = conclusion(
        results(point(70, 0.7, 0.3, False, advice=advice), point(60, 0.6, 0.4, False))
    )
    assert found.headline == "No file passed."
    assert found.advice.text.startswith("xnnpack-8da4w-70mb: parity: mean KL is 0.3")
    assert found.advice.command == advice.command


def test_another_model_that_scores_clearly_more_is_pointed_out():
    chosen = point(65, 0.6, 0.1, chosen=True)
    close, better = point(90, 0.63, 0.1, model="close"), point(200, 0.8, 0.1, model="large")
    assert conclusion(results(chosen, close)).notes == ()
    (note,) = conclusion(results(chosen, close, better)).notes
    assert note.startswith("large xnnpack-8da4w-200mb")
    assert "min_task_score" in note
