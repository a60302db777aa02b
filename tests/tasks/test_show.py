import re
from html import unescape

import pytest
from markdown_it import MarkdownIt

from edgeproof.config.pipeline import Pipeline
from edgeproof.outcome import Advice, Outcome
from edgeproof.tasks import show
from tests.artifacts import ATTEMPTS, manifest, point

(JOB,) = Pipeline(models="owner/model").jobs()


def rendered(*rows):
    return MarkdownIt().enable("table").render(show.page(list(rows), "http://127.0.0.1:5000/"))


@pytest.mark.parametrize("word", ["short", "/a/path" * 20])
def test_a_models_text_stays_text_in_the_results(word):
    text = f"<img src=x> | [a](http://b.invalid) **c** `d` &amp; {word}\n```\n# e\x1b[2J"
    outcome = Outcome(job=JOB, error=text, advice=Advice(text=text, command=text))
    html = rendered(show.Row(outcome, "http://127.0.0.1:5000/#/runs/1"))
    shown = " ".join(unescape(html).split())
    assert shown.count(" ".join(text.split()).replace("\x1b", "\\x1b")) == 3
    assert [html.count(tag) for tag in ("<td>", "<a ", "<img", "<h1")] == [5, 1, 0, 0]
    assert '<a href="http://127.0.0.1:5000/#/runs/1">' in html


def test_a_failure_has_its_cause_once_and_then_what_to_do():
    described = manifest(passed=False)
    advice = Advice(text="Nothing was published.", command="edgeproof convert 'a b' --attempts 3")
    outcome = Outcome(job=JOB, manifest=described, advice=advice)
    lines = [described.reason, advice.text, advice.command]
    assert show.explanation(outcome.result()).splitlines() == lines
    assert show.line(outcome).endswith("failed. " + "\n".join(lines))
    html = rendered(show.Row(outcome))
    assert html.count("mean KL is") == 1
    assert "<p>{}</p>\n<p>{}</p>\n<pre><code>{}\n".format(*lines) in html


def test_the_results_have_each_attempt_and_each_warning_once():
    mended = Outcome(job=JOB, manifest=manifest(attempts=ATTEMPTS, warnings=("Both.", "Mine.")))
    other = Outcome(job=JOB.but(name="other"), manifest=manifest(warnings=("Both.",)))
    html = rendered(show.Row(mended), show.Row(other))
    assert [re.sub("<.*?>", "", item) for item in re.findall("<li>(.*)</li>", html)] == [
        "failed: the recipe as it was given. KL 0.071, top-1 82.9%, 136.0 MB",
        "error: rotation (methods=rotate). No room.",
        "passed, final: a wider head (head_bits=16). KL 0.02, top-1 93.0%, 172.5 MB",
    ]
    assert html.endswith("<p>Both.</p>\n<p>model · xnnpack-8da8w: Mine.</p>\n")


def test_a_cancelled_job_is_no_error_and_a_cancelled_sweep_concludes_nothing():
    killed = Outcome(job=JOB, error="export was killed (SIGKILL).")
    html = rendered(show.Row(point(65, 0.77, 0.1)), show.Row(killed, cancelled=True))
    assert "<td>cancelled</td>" in html
    assert not re.search("error|SIGKILL|No file passed", html)


def test_an_error_keeps_no_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "not-for-the-logs")
    outcome = Outcome(job=JOB).failed(ValueError("sent not-for-the-logs"))
    assert show.line(outcome).endswith("error. ValueError: sent ***")
