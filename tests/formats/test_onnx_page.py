"""The chat page, in Chromium."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from edgeproof.checkpoint.tokenizer import assistant, user
from edgeproof.checks.decoding import greedy
from edgeproof.errors import InputError
from edgeproof.formats.onnx import format as fmt
from edgeproof.formats.onnx.running import javascript
from edgeproof.formats.onnx.running.page import page_settings
from edgeproof.formats.onnx.running.programs import find_browser
from edgeproof.formats.onnx.running.server import serving
from tests import artifacts, models
from tests.formats.test_onnx import TOOLS, exported
from tests.formats.test_onnx_web import edit

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_browser())


@pytest.fixture
def subject(tmp_path):
    """It has no stop token, so only the page can end an answer."""
    subject, _ = exported(tmp_path, models.tiny_model("llama"), "fp32", context=320)
    for name in ("config.json", "generation_config.json"):
        edit(subject, name, eos_token_id=None)
    return subject


@contextmanager
def opened(browser, subject, query="", **changes):
    folder = subject.file.parents[1]
    settings = page_settings(folder, subject.file) | changes
    with serving(folder, javascript.install(TOOLS), settings) as url, browser.new_page() as page:
        page.set_default_timeout(120_000)
        page.goto(url + query)
        yield page


def send(page, text):
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def answer_to(page, text):
    send(page, text)
    expect(page.locator("#send")).to_be_enabled()
    return page.locator(".assistant").last.text_content()


def start_of_answer(subject, messages):
    tokens = greedy(fmt.load(subject.file, 0), subject.tokenizer.chat(messages), [], 9)
    return subject.tokenizer.decode(tokens).rstrip("\ufffd")


def test_the_command_serves_a_page_that_streams_the_answer_as_text(browser, subject, tmp_path):
    question = "<b>Hello</b>"
    first = greedy(fmt.load(subject.file, 0), subject.tokenizer.chat([user(question)]), [], 12)
    edit(subject, "generation_config.json", eos_token_id=first[-1])
    folder = shutil.copytree(subject.file.parents[1], tmp_path / "<i>tiny/onnx")
    script = (
        "import sys; from pathlib import Path;"
        "from edgeproof.formats.onnx.running.page import serve_chat;"
        # A shell starts its background jobs with Ctrl-C ignored.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "serve_chat(*map(Path, sys.argv[1:])); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, folder, folder / "onnx/model.onnx", TOOLS]
    requested = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[1]
            with browser.new_page() as page:
                page.on("request", lambda request: requested.append(request.url))
                page.goto(url)
                answer = answer_to(page, question)
                assert "tok/s" in page.get_by_role("status").text_content()
                assert page.title() == page.locator("h1").text_content() == "<i>tiny"
                assert page.locator(".user").text_content() == question
                assert page.locator(".note").count() == 0
        finally:
            server.send_signal(signal.SIGINT)
    assert answer == subject.tokenizer.decode(first[: first.index(first[-1]) + 1])
    assert all(each.startswith((url, f"blob:{url}")) for each in requested)
    assert server.returncode == 0


def test_a_chat_keeps_its_system_prompt_and_says_what_the_context_cut(browser, subject):
    system = {"role": "system", "content": "Be brief."}
    with opened(browser, subject) as page:
        status, notes = page.get_by_role("status"), page.locator(".note")
        page.get_by_label("System prompt").fill(system["content"])
        answer = answer_to(page, "One")
        assert answer.startswith(start_of_answer(subject, [system, user("One")]))
        assert not answer.startswith(start_of_answer(subject, [user("One")]))
        room = 320 - len(subject.tokenizer.chat([system, user("One")]))
        assert room > 256
        assert status.text_content().startswith(f"{room} tokens")
        assert "filled the context of 320 tokens" in notes.text_content()

        assert answer_to(page, "Two").startswith(start_of_answer(subject, [system, user("Two")]))
        assert "The first 2 messages no longer fit" in notes.nth(1).text_content()

        answer_to(page, long := "7 " * 400 + "!")
        assert "the context holds 320. Shorten it." in page.locator(".error").text_content()
        assert page.get_by_label("Message").input_value() == long

        page.get_by_label("System prompt").fill(long)
        answer_to(page, "Three")
        assert "Shorten the system prompt." in page.locator(".error").last.text_content()
        assert status.text_content() == "The system prompt is too long."
        expect(page.get_by_label("System prompt")).to_be_focused()

        page.get_by_text("New chat").click()
        assert (status.text_content(), page.locator("#log p").count()) == ("Ready", 0)


def test_an_answer_can_be_read_from_its_start_and_stopped_with_double_clicks(browser, subject):
    with opened(browser, subject, context=10**6) as page:
        page.set_viewport_size({"width": 320, "height": 360})
        expect(page.locator("#send")).to_be_enabled()
        page.get_by_label("Message").fill("One")
        page.get_by_role("button", name="Send").dblclick()
        expect(page.get_by_role("button", name="Stop")).to_be_enabled()
        page.wait_for_function("document.getElementById('log').scrollTop > 30")
        height = page.locator("#log").evaluate("log => (log.scrollTop = 0, log.scrollHeight)")
        page.wait_for_function(f"document.getElementById('log').scrollHeight > {height}")
        page.get_by_label("Message").fill("A draft")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".note")).to_have_text("You stopped this answer.")
        page.mouse.down(click_count=2)  # The second click of a double click, once it has stopped.
        page.mouse.up(click_count=2)
        assert page.get_by_label("Message").input_value() == "A draft"
        assert page.locator(".user").count() == 1
        assert page.locator("#log").evaluate("log => log.scrollTop") == 0

        history = [user("One"), assistant(page.locator(".assistant").text_content()), user("Two")]
        send(page, "Two")
        expect(page.locator(".assistant").last).to_contain_text(start_of_answer(subject, history))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.unlink(), "onnx/model.onnx_data is not in the model's folder"),
        (lambda data: data.write_bytes(b"cut short"), "Out of bounds"),
    ],
)
def test_a_failed_load_gives_its_cause(browser, subject, damage, cause):
    damage(subject.file.with_suffix(".onnx_data"))
    with opened(browser, subject) as page:
        assert cause in page.locator(".error").text_content()
        assert page.get_by_role("status").text_content() == "The model did not load."
        assert page.locator("#progress").is_hidden()
        assert page.locator("#send").is_disabled()


def test_without_webgpu_nothing_is_downloaded_and_wasm_is_offered(browser, subject):
    with opened(browser, subject, "blank.html") as page:
        requested = []
        page.context.on("request", lambda request: requested.append(request.url))
        page.add_init_script("navigator.gpu.requestAdapter = async () => null")
        page.goto(page.url.replace("blank.html", "?device=webgpu"))
        assert "This browser has no WebGPU" in page.locator(".error").text_content()
        assert not any("/model/" in url for url in requested)
        page.get_by_role("link", name="Use WASM").click()
        expect(page.get_by_role("status")).to_have_text("Ready")
        assert any("/model/" in url for url in requested)


def test_the_page_takes_its_name_from_the_manifest_and_refuses_a_broken_folder(subject):
    folder = subject.file.parents[1]
    artifacts.manifest("onnx-fp32", name="river-guide").write(folder / "manifest.json")
    assert page_settings(folder, subject.file)["name"] == "river-guide"
    subject.file.write_bytes(subject.file.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"model\.onnx is damaged"):
        page_settings(folder, subject.file)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        page_settings(folder, subject.file)
