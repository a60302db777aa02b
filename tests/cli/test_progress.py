"""From a loop in a stage to a line in a log."""

from edgeproof.cli import progress
from edgeproof.process.count import Counted, Watcher, between, counted, counting_into, parts


def test_nested_work_is_counted_as_shares_of_the_whole(tmp_path):
    shares = []
    watcher = Watcher(tmp_path, shares.append)
    with counting_into(tmp_path), between(0.2, 1), between(0, 0.5):
        for _ in counted("abcd"):
            watcher.look()
            watcher.look()
    assert shares == [0.2, 0.3, 0.4, 0.5]
    assert not list(tmp_path.iterdir())


def test_each_part_has_room_for_a_count_of_its_own(tmp_path):
    shares = []
    watcher = Watcher(tmp_path, shares.append)
    with counting_into(tmp_path):
        for part in parts(["ab", "cdef"]):
            for _ in counted(part):
                watcher.look()
    assert shares == [0.25, 0.5, 0.625, 0.75, 0.875]


def test_a_log_gets_the_share_and_the_time_left_now_and_then(monkeypatch, capsys):
    clock = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    counts = [(15, 0), (20, 0.05), (30, 0.1), (240, 0.8), (300, 0.25), (315, 0.5)]
    with progress.shown_progress(quiet=False) as show:
        show("model", "q4", "quantize")
        for clock[0], share in counts:
            show("model", "q4", Counted("quantize", share))
    assert capsys.readouterr().err.splitlines() == [
        "    0 s  starting",
        "    0 s  model q4: quantize",
        "   15 s  model q4: quantize, running",
        "   30 s  model q4: quantize, 10%, about 4 min left",
        "  240 s  model q4: quantize, 80%, about 60 s left",
        "  300 s  model q4: quantize, 25%",
        "  315 s  model q4: quantize, 50%, about 30 s left",
    ]
