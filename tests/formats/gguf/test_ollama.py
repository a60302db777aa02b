"""The Modelfile in Ollama itself, on loopback."""

import os
import shutil
import subprocess

import httpx
import pytest
from tenacity import Retrying, stop_after_delay, wait_fixed

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.decoding import greedy
from edgeproof.checks.token_ids import CHATS
from edgeproof.formats.gguf.modelfile import write_modelfile
from edgeproof.formats.gguf.runner import GgufRunner
from tests.formats.gguf.files import CONTEXT, exported, written
from tests.models import TEMPLATE, save, save_tokenizer, tiny_model
from tests.servers import free_ports

# Each would end the Modelfile's string, or be run by Go, if it were written as it stands.
AWKWARD = TEMPLATE.replace(
    "{{ bos_token }}",
    "{{ bos_token }}{% if messages[0].role != 'system' %}"
    '{{ \'Say """ {{ .Prompt }} é\\nFROM x\' }}{% endif %}',
)


@pytest.fixture
def ollama(tmp_path):
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not installed")
    host = f"127.0.0.1:{free_ports(1)[0]}"
    settings = {"HOME": str(tmp_path), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    settings["PATH"] = os.environ["PATH"]
    with (tmp_path / "ollama.log").open("wb") as log:
        server = subprocess.Popen(["ollama", "serve"], env=settings, stdout=log, stderr=log)
    try:
        with httpx.Client(base_url=f"http://{host}/api", timeout=120, trust_env=False) as client:
            Retrying(stop=stop_after_delay(120), wait=wait_fixed(0.2))(client.get, "version")
            yield client, settings
    finally:
        server.terminate()
        server.wait()


def test_ollama_makes_the_trainings_prompts_and_the_checked_answer(ollama, tmp_path):
    client, settings = ollama
    export = exported(save(tiny_model("llama"), tmp_path / "tiny", AWKWARD), tmp_path / "work")
    file, source = written(export), export.tokenizer
    command = ["ollama", "create", "tiny", "-f", file.with_name("Modelfile")]
    subprocess.run(command, env=settings, check=True, capture_output=True)

    def ask(messages, **more):
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 6, "num_thread": 1}
        body = {"model": "tiny", "messages": messages, "stream": False, "options": options}
        return client.post("chat", json=body | more).raise_for_status().json()

    for kind in ("a question", "several turns", "a system message"):
        messages = CHATS[kind].messages
        prompt = ask(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert f"<bos>{prompt}" == source.render(messages)
    ids, reply = source.chat(messages), ask(messages)
    expected = source.decode(greedy(GgufRunner(file, CONTEXT), ids, source.stop_ids, 6))
    assert reply["prompt_eval_count"] == len(ids)
    # It leaves out bytes that are not UTF-8, with whatever is waiting behind them.
    assert reply["message"]["content"].startswith(readable := expected.partition("\ufffd")[0])
    assert len(readable) > 2


def test_a_template_that_go_cannot_restate_is_left_out_aloud(tmp_path):
    save_tokenizer(tmp_path, TEMPLATE.replace("{{ m.role }}", "{{ loop.index }}"))
    write_modelfile(Tokenizer(tmp_path), tmp_path / "tiny-F16.gguf", CONTEXT)
    text = (tmp_path / "Modelfile").read_text()
    assert "\nTEMPLATE" not in text
    assert "Ollama needs a TEMPLATE written for it" in text
