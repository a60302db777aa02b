import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from edgeproof.checks.task import Paired
from edgeproof.formats.onnx.running.programs import find_browser
from edgeproof.outcome import Advice, Outcome
from edgeproof.records.evidence import Sample
from edgeproof.records.manifest import Check
from edgeproof.records.task import Pair, Task
from edgeproof.tracking.chart import thinned
from edgeproof.tracking.report import job_report, run_report, sweep_plots
from tests.artifacts import ATTEMPTS, artifact, manifest, outcome, point, publications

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


def place(coordinate):
    return float(coordinate.removesuffix("%"))


@pytest.fixture
def passed(tmp_path):
    return outcome(artifact(tmp_path))


def test_the_verdict_comes_first_and_the_jump_is_drawn_at_the_window(passed):
    html = job_report(passed.but(manifest=manifest(kl=2.8, passed=False)))
    body = Page(html.partition("<body>")[2])
    assert body.text.split()[0] == "Failed:"
    (window,) = [place(line["x1"]) for line in body.all("line") if line.get("id") == "window"]
    points = [tuple(map(float, p.split(","))) for p in body.all("polyline")[0]["points"].split()]
    (limit,) = [place(line["y1"]) for line in body.all("line") if "failed" in line["class"]]
    assert len(points) == 64
    assert all((y < limit) == (x >= window) for x, y in points)  # SVG's y runs downwards.


def test_a_limit_is_a_least_or_a_most_and_kl_is_explained(passed):
    checks = [
        Check(gate="parity", name="one", status="passed", value=0.9, limit=0.88, key="min_top1"),
        Check(gate="parity", name="two", status="passed", value=0.02, limit=0.05, key="max_kl"),
    ]
    described = manifest(checks=checks, changed_limits={"max_kl": 0.2}, warnings=("Rows repeat.",))
    text = Page(job_report(passed.but(manifest=described))).text
    assert re.findall(r"at (least|most) ([\d.]+) (\w+(?:, changed)?)", text)[-2:] == [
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
    heights += [place(circle["cy"]) for circle in page.all("circle")]
    assert len(heights) == len(series)
    assert all(0 <= y <= 100 for y in heights)


def test_thinning_averages_and_does_not_hide_nan():
    assert thinned([(0, 1.0), (1, 3.0), (2, 1.0), (3, None)], most=2) == [(0, 2.0), (2, None)]


def test_the_run_s_plot_has_a_point_for_each_measured_job(passed):
    passed = passed.but(manifest=manifest())
    small = passed.but(manifest=manifest("xnnpack-8da4w", kl=0.3, passed=False))
    page = Page(run_report("nightly", [passed, small, Outcome(job=passed.job, error="Killed.")]))
    large, worse = page.all("circle")
    assert place(worse["cx"]) < place(large["cx"])
    assert place(worse["cy"]) < place(large["cy"])
    assert "1 of 3 passed" in page.text
    assert "Killed." in page.text


def test_reports_are_self_contained_and_text_stays_text(passed):
    described = manifest(
        source=manifest().source.but(name=HOSTILE),
        samples=[Sample(prompt=HOSTILE, original="<" + HOSTILE, artifact=HOSTILE)],
        checks=[Check(gate="runtime", name=HOSTILE, status="failed", detail=HOSTILE)],
        attempts=[ATTEMPTS[0].but(remedy=HOSTILE, changes={HOSTILE: HOSTILE}, reason=HOSTILE)],
        warnings=[HOSTILE],
    )
    job = passed.job.but(name=HOSTILE)
    hostile = passed.but(
        job=job,
        manifest=described,
        error=HOSTILE,
        publications=publications(HOSTILE),
        advice=Advice(text=HOSTILE, command=HOSTILE),
    )
    swept = [hostile.but(chosen=True)]
    runs = (run_report(HOSTILE, [hostile]), run_report(HOSTILE, swept))
    for html in (job_report(hostile), *runs, *sweep_plots(swept).values()):
        page = Page(html)
        assert not page.all("script")
        assert not {"src", "href", "onerror"} & {key for _, each in page.elements for key in each}
        assert HOSTILE.replace("\x1b", "\\x1b") in page.text
        assert "\x1b" not in html


def text_of(html):
    return " ".join(Page(html.partition("<body>")[2]).text.split())


def test_a_failure_opens_with_its_cause_once_and_then_what_to_do(passed):
    attempts = (ATTEMPTS[0].but(final=True), ATTEMPTS[1])
    described = manifest(kl=2.8, passed=False, attempts=attempts, warnings=("Rows repeat.",))
    described = described.but(attempts=(attempts[0].but(reason=described.reason), attempts[1]))
    advice = Advice(text="Nothing was published.", command="edgeproof convert 'a b' --attempts 3")
    failed = passed.but(manifest=described, advice=advice)
    for html in (job_report(failed), run_report("nightly", [failed, passed])):
        text = text_of(html)
        assert text.count(described.reason) == 1
        assert 0 < text.index(f"{described.reason} {advice.text} {advice.command}") < 60
        assert "Rows repeat." in text


def test_each_attempt_is_shown_with_its_changes_and_figures(passed):
    mended = passed.but(manifest=manifest(attempts=ATTEMPTS))
    assert "failed, and passed with a wider head." in text_of(job_report(mended))
    for html in (job_report(mended), run_report("nightly", [mended])):
        text = text_of(html)
        assert f"as it was givenfailed 0.071 82.9% 136 {ATTEMPTS[0].reason}" in text
        assert "rotation: methods=rotateerror No room." in text
        assert "a wider head: head_bits=16passed, final 0.02 93.0% 172.5" in text


@pytest.fixture
def full(passed):
    """An outcome with every section of the report."""
    scores = {"lost": (1, 0), "missed": (0, 0), "kept": (1, 1)}
    pairs = [
        Pair(
            line=1,
            prompt=name,
            expected="a",
            answers=tuple("ba"[s] for s in both),
            scores=both,
            same=name != "lost",
        )
        for name, both in scores.items()
    ]
    metrics = point(65, 0.77, 0.21).manifest.metrics | {
        "task_agreement": 0.9,
        "kl_task": 0.0123,
        "top1_task": 0.975,
        "ram_mb": 187,
        "node_decode_tok_s": 41.5,
        "wasm_decode_tok_s": 6.25,
        "vocabulary": 4096,
        "vocabulary_original": 49152,
        "vocabulary_loss": 0.01,
        "length_ratio_task": 1.01,
    }
    described = manifest(
        metrics=metrics,
        attempts=ATTEMPTS,
        task=Task(file="test.jsonl", digest="0", scoring="whole", rows=300),
        warnings=("a_very_long_word" * 8,),
    )
    return passed.but(
        manifest=described.but(recipe=described.recipe | {"budget": "task"}),
        pairs=Paired("whole", tuple(pairs), "0").shown(),
        publications=publications("s3://bucket/" + "x" * 90),
    )


def test_the_report_has_ram_every_speed_and_the_rows_that_both_get_wrong(full, passed):
    text = text_of(job_report(full))
    for tile in ("187MB of RAM", "41.5tokens/s in Node", "6.25tokens/s in the browser"):
        assert tile in text
    assert re.search("that changed.*lost.*both get wrong.*missed.*did not change.*kept", text)
    assert text.count("missed") == 1
    assert "proven for this task alone" in text
    assert "0.0123mean KL on the task's rows" in text
    assert "task alone" not in job_report(passed)
    assert " 187 719 138.5 41.5 6.25 " in text_of(run_report("nightly", [full]))


SWEEP = [
    point(60, 0.70, 0.30, passed=False),
    point(65, 0.77, 0.15, chosen=True),
    point(75, 0.78, 0.05),
]


def test_a_sweep_plots_score_and_kl_against_size_and_speed_with_their_intervals():
    files = sweep_plots(SWEEP)
    assert list(files) == [
        f"{y}_by_{x}.svg" for y in ("task_score", "kl") for x in ("size", "speed")
    ]
    html = run_report("sweep", SWEEP)
    assert [f"{svg['id']}.svg" for svg in Page(html).all("svg")] == list(files)
    assert "xnnpack-8da4w-65mb (65 MB, 77.0% on the task) is the smallest" in text_of(html)
    assert all(ElementTree.fromstring(svg).tag.endswith("}svg") for svg in files.values())

    def drawn(name, tag, kind, *keys):
        shapes = [each for each in Page(files[name]).all(tag) if each["class"] == kind]
        return [[place(shape[key]) for key in keys] for shape in shapes]

    small, chosen, large = drawn("task_score_by_size.svg", "circle", "dot", "cx", "cy")
    assert (chosen[0] - small[0]) / (large[0] - small[0]) == pytest.approx(5 / 15, abs=0.01)
    assert drawn("task_score_by_size.svg", "circle", "ring", "cx", "cy") == [chosen]
    per_point = (small[1] - large[1]) / 8
    low, high = drawn("task_score_by_size.svg", "line", "interval", "y1", "y2")[1]
    assert (low - high) / per_point == pytest.approx(2 * 1.96, abs=0.02)
    ((least,),) = drawn("task_score_by_size.svg", "line", "rule failed", "y1")
    assert (least - large[1]) / per_point == pytest.approx(3, abs=0.02)
    fast, _, slow = drawn("kl_by_speed.svg", "circle", "dot", "cx", "cy")
    assert fast[0] > slow[0]
    assert fast[1] < slow[1]
    assert "at most 0.2" in files["kl_by_size.svg"]
    assert "at most" not in sweep_plots([point(65, 0.77, 0.004)])["kl_by_size.svg"]


def test_the_reports_fit_a_phone_and_a_laptop_with_text_that_can_be_read(full):
    pages = [job_report(full), run_report("nightly", [full]), run_report("sweep", SWEEP)]
    heights = "texts => texts.map(text => text.getBoundingClientRect().height)"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_browser()).new_page()
        for html in pages:
            page.set_content(html)
            for width in (320, 861):
                page.set_viewport_size({"width": width, "height": 600})
                assert page.evaluate("document.documentElement.scrollWidth") == width
                assert min(page.locator("svg text").evaluate_all(heights)) >= 11
