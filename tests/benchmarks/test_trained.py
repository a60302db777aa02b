"""What `make test-models` prints and returns."""

from benchmarks.trained import report
from edgeproof.outcome import Result

PASSED = Result(
    model="acme/tiny",
    recipe="onnx-q8",
    status="passed",
    path=None,
    cached=False,
    reason=None,
    metrics={"size_mb": 135.8, "kl": 0.0163, "top1": 0.9271, "checks_not_run": 0},
)


def test_a_pass_is_a_row_of_markdown(capsys):
    assert report([PASSED]) == 0
    assert capsys.readouterr().out.endswith("| tiny | `onnx-q8` | passed | 136 | 0.016 | 92.7% |\n")


def test_one_job_that_does_not_pass_fails_the_run(capsys):
    crashed = PASSED.but(status="error", reason="lower was killed", metrics={})
    assert report([PASSED, crashed]) == 1
    printed = capsys.readouterr()
    assert printed.out.endswith("| tiny | `onnx-q8` | error |  |  |  |\n")
    assert printed.err == "acme/tiny onnx-q8: lower was killed\n"
