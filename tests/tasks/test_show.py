from html import unescape

from markdown_it import MarkdownIt

from edgeproof.config.pipeline import Pipeline
from edgeproof.outcome import Outcome
from edgeproof.tasks import show

(JOB,) = Pipeline(models="owner/model").jobs()


def test_a_models_text_stays_text_in_the_table():
    text = "<img src=x> | [a](http://b.invalid) **c** `d` &amp;"
    outcome = Outcome(job=JOB, error=f"{text}\n\n# e\x1b[2J")
    table = show.table([outcome], ["http://127.0.0.1:5000/#/runs/1"])
    html = MarkdownIt().enable("table").render(table)
    assert f"<td>{text} # e\\x1b[2J</td>" in unescape(html)
    assert (html.count("<td>"), html.count("<a "), html.count("<img")) == (10, 1, 0)
    assert '<a href="http://127.0.0.1:5000/#/runs/1">' in html


def test_an_error_keeps_no_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "not-for-the-logs")
    outcome = Outcome(job=JOB).failed(ValueError("sent not-for-the-logs"))
    assert show.line(outcome).endswith("error. ValueError: sent ***")
