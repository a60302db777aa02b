import re
from html.parser import HTMLParser

import pytest

from edgeproof.outcome import Outcome
from edgeproof.records.evidence import Sample
from edgeproof.records.manifest import Check
from edgeproof.tracking.chart import thinned
from edgeproof.tracking.report import job_report, run_report
from tests.artifacts import artifact, manifest, outcome, publications

HOSTILE = '</div></svg><script src="//x.test"></script><img src=x onerror=alert(1)> \x1b[2J'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


@pytest.fixture
def passed(tmp_path):
    return outcome(artifact(tmp_path))


def test_the_verdict_comes_first_and_the_jump_is_drawn_at_the_window(passed):
    html = job_report(passed.but(manifest=manifest(kl=2.8, passed=False)))
    body = Page(html.partition("<body>")[2])
    assert body.text.split()[0] == "Failed:"
    (window,) = [float(line["x1"]) for line in body.all("line") if line.get("id") == "window"]
    points = [tuple(map(float, p.split(","))) for p in body.all("polyline")[0]["points"].split()]
    (limit,) = [float(line["y1"]) for line in body.all("line") if "failed" in line["class"]]
    assert len(points) == 64
    assert all((y < limit) == (x >= window) for x, y in points)  # SVG's y runs downwards.


def test_a_limit_is_a_least_or_a_most_and_kl_is_explained(passed):
    checks = [
        Check(gate="parity", name="one", status="passed", value=0.9, limit=0.88, key="min_top1"),
        Check(gate="parity", name="two", status="passed", value=0.02, limit=0.05, key="max_kl"),
    ]
    described = manifest(checks=checks, changed_limits={"max_kl": 0.2}, warnings=("Rows repeat.",))
    text = Page(job_report(passed.but(manifest=described))).text
    assert re.findall(r"at (least|most) ([\d.]+)(\w+(?:, changed)?)", text)[-2:] == [
        ("least", "0.88", "min_top1"),
        ("most", "0.05", "max_kl, changed"),
    ]
    assert "Warning: Rows repeat." in text
    assert "Kullback–Leibler" in text
    assert "Kullback–Leibler" in run_report("nightly", [passed])


@pytest.mark.parametrize(
    ("original", "made", "marks"),
    [
        ("Love is patient, too", "Love is painful, too", ["patient,", "painful,"]),
        ("Love is", "Love is", []),
        ("Love is ", "Love is more", ["more"]),
        (None, "Love is", []),
        ("愛" * 30 + "は", "愛" * 30 + "が", ["は", "が"]),
    ],
)
def test_the_first_difference_is_highlighted(passed, original, made, marks):
    sample = Sample(prompt="?", original=original, artifact=made)
    html = job_report(passed.but(manifest=manifest(samples=[sample])))
    assert re.findall("<mark>(.*?)</mark>", html) == marks
    assert made in Page(html).text


@pytest.mark.parametrize("series", [[(0, None), (1, None)], [(0, 0.0), (1, -1e-9)], [(5, 1e30)]])
def test_any_series_stays_inside_the_plot(passed, series):
    described = manifest(kl_by_position=series, metrics={"kl": None}, window=None)
    page = Page(job_report(passed.but(manifest=described)))
    heights = [float(p.split(",")[1]) for p in page.all("polyline")[0]["points"].split()]
    heights += [float(circle["cy"]) for circle in page.all("circle")]
    assert len(heights) == len(series)
    assert all(0 < y < 280 for y in heights)


def test_thinning_averages_and_does_not_hide_nan():
    assert thinned([(0, 1.0), (1, 3.0), (2, 1.0), (3, None)], most=2) == [(0, 2.0), (2, None)]


def test_the_run_s_plot_has_a_point_for_each_measured_job(passed):
    passed = passed.but(manifest=manifest())
    small = passed.but(manifest=manifest("xnnpack-8da4w", kl=0.3, passed=False))
    page = Page(run_report("nightly", [passed, small, Outcome(job=passed.job, error="Killed.")]))
    large, worse = page.all("circle")
    assert float(worse["cx"]) < float(large["cx"])
    assert float(worse["cy"]) < float(large["cy"])
    assert "1 of 3 passed" in page.text
    assert "Killed." in page.text


def test_reports_are_self_contained_and_text_stays_text(passed):
    described = manifest(
        source=manifest().source.but(name=HOSTILE),
        samples=[Sample(prompt=HOSTILE, original="<" + HOSTILE, artifact=HOSTILE)],
        checks=[Check(gate="runtime", name=HOSTILE, status="failed", detail=HOSTILE)],
    )
    job = passed.job.but(name=HOSTILE)
    hostile = passed.but(
        job=job, manifest=described, error=HOSTILE, publications=publications(HOSTILE)
    )
    for html in (job_report(hostile), run_report(HOSTILE, [hostile])):
        page = Page(html)
        assert not page.all("script")
        assert not {"src", "href", "onerror"} & {key for _, each in page.elements for key in each}
        assert HOSTILE.replace("\x1b", "\\x1b") in page.text
        assert "\x1b" not in html
