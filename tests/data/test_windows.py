"""What is tokenized of a file, and how much."""

import re

import pytest

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.probes import passage
from edgeproof.config.rows import RowFile
from edgeproof.data.templates import check_chats
from edgeproof.data.windows import calibration_windows, evaluation_windows
from edgeproof.errors import InputError
from tests.data.test_rows import ASK, SAY, SYSTEM, TOOL, call, write
from tests.jobs import build, planned
from tests.models import BOS, save_tokenizer

pytestmark = pytest.mark.in_process

STRICT = (
    "{{ bos_token }}{{ tools | tojson }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "{{ m.content or m.tool_calls[0].function.arguments | tojson }}{% endfor %}"
)


@pytest.fixture
def tokenizer(tiny):
    return Tokenizer(tiny())


@pytest.fixture
def strict(tmp_path):
    save_tokenizer(tmp_path, STRICT)
    return Tokenizer(tmp_path)


def numbered(path, count):
    lines = [f"Entry <{n}> of the harbour's log, in fair weather." for n in range(count)]
    if path.suffix == ".txt":
        path.write_text("\n".join(lines))
    elif path.stem == "one":
        write(path, [{"text": " ".join(lines)}])
    else:
        write(path, [{"prompt": line, "completion": "Noted."} for line in lines])
    return RowFile(path)


def numbers(tokenizer, windows):
    return [int(n) for each in windows for n in re.findall(r"<(\d+)>", tokenizer.decode(each))]


@pytest.mark.parametrize("name", ["log.txt", "log.jsonl", "one.jsonl"])
def test_little_is_tokenized_and_it_comes_from_all_over_the_file(tmp_path, tokenizer, name):
    path, encode, lengths = numbered(tmp_path / name, 10_000), tokenizer.encode, []
    tokenizer.encode = lambda text: lengths.append(len(text)) or encode(text)
    windows = calibration_windows(path, tokenizer, 32, 64, seed=0)
    assert [(window.count(BOS), window[0], len(window)) for window in windows] == [
        (1, BOS, 64)
    ] * 32
    assert {n // 2500 for n in numbers(tokenizer, windows)} == {0, 1, 2, 3}
    assert sum(lengths) < 25_000
    assert windows == calibration_windows(path, tokenizer, 32, 64, seed=0)
    assert windows != calibration_windows(path, tokenizer, 32, 64, seed=1)
    lengths.clear()
    windows = evaluation_windows(path, tokenizer, 24_000, 512)
    assert 23_998 <= sum(map(len, windows)) <= 24_000
    assert {n // 2500 for n in numbers(tokenizer, windows)} == {0, 1, 2, 3}
    assert sum(lengths) < 70_000


def test_windows_start_where_a_chat_does(tmp_path, tokenizer):
    windows = calibration_windows(numbered(tmp_path / "a.jsonl", 200), tokenizer, 16, 128, seed=0)
    opening = tokenizer.chat([{"role": "user", "content": "Entry"}])[:4]
    assert sum(window[:4] == opening for window in windows) >= 15  # The file's last need not.


def test_a_long_system_prompt_takes_its_windows_once(tmp_path, tokenizer):
    system = {"role": "system", "content": passage("filler")[:300]}
    chats = [[system, {"role": "user", "content": f"Is <{n}> open?"}, SAY] for n in range(100)]
    write(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    windows = calibration_windows(RowFile(tmp_path / "a.jsonl"), tokenizer, 16, 64, seed=0)
    assert len(set(map(tuple, windows))) == 16
    assert len(set(numbers(tokenizer, windows))) >= 12


def test_a_small_file_is_used_whole(tmp_path, tokenizer):
    text = passage("filler")[:3000].strip()
    (path := tmp_path / "a.txt").write_text(text + "\n")
    tokens = tokenizer.encode(text)
    windows = evaluation_windows(RowFile(path), tokenizer, 8192, 100)
    assert [token for window in windows for token in window[1:]] == tokens
    assert {window[0] for window in windows} == {BOS}
    shorter = calibration_windows(RowFile(path), tokenizer, 16, 4096, seed=0)
    assert {len(window) for window in shorter} == {len(tokens) // 4 + 1}
    assert len(shorter) >= 4
    path.write_text("Too little.")
    with pytest.raises(InputError, match="calibration needs 500"):
        calibration_windows(RowFile(path), tokenizer, 16, 128, seed=0)


def test_calibrations_rows_are_not_scored(tmp_path, tokenizer):
    seen, scored = numbered(tmp_path / "a.jsonl", 20), numbered(tmp_path / "b.jsonl", 23)
    windows = evaluation_windows(scored, tokenizer, 8192, 128, seen)
    assert sorted(numbers(tokenizer, windows)) == [20, 21, 22]
    assert evaluation_windows(seen, tokenizer, 8192, 128, seen) == []


def test_tools_and_calls_reach_the_tokens(tmp_path, strict):
    path = write(tmp_path / "a.jsonl", [{"messages": [ASK, call(days=2)], "tools": [TOOL]}])
    (window,) = evaluation_windows(RowFile(path), strict, 8192, 1024)
    text = strict.decode(window)
    assert "Looks outside." in text
    assert text.endswith('{"days": 2}')


def test_a_chat_that_the_template_cannot_show_is_refused_with_its_line(tmp_path, strict, tokenizer):
    chats = [[ASK, SAY], [ASK, call(days=2)], [SYSTEM, ASK, SAY]]
    path = write(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    with pytest.raises(InputError, match=r"a\.jsonl, line 3: .*No system role"):
        check_chats(RowFile(path), strict)
    with pytest.raises(InputError, match=r"a\.jsonl, line 2: .*leaves out tool_calls"):
        check_chats(RowFile(path), tokenizer)


def test_a_job_scored_on_its_calibration_gets_a_warning_and_no_score(tiny, tmp_path):
    path = numbered(tmp_path / "log.jsonl", 20).path
    recipe = {"base": "xnnpack-8da8w", "calibration": path, "calibration_tokens": 512}
    manifest = build(tiny(), recipe, evaluation=path).manifest
    assert "kl_evaluation" not in manifest.metrics
    warning = manifest.warnings[0]
    assert warning.startswith("Every row of log.jsonl is in the calibration file")
    with pytest.raises(InputError, match=r"max_evaluation_kl: it cannot be applied\. Every row"):
        planned(tiny(), recipe, evaluation=path, gates={"max_evaluation_kl": 1})


def test_a_job_refuses_a_bad_chat_before_it_calibrates(tiny, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": [ASK, call(days=2)]}])
    with pytest.raises(InputError, match=r"a\.jsonl, line 1"):
        build(tiny(), "xnnpack-8da4w", evaluation=path)
