"""A file through the stages, faults in its model, the GPU backend, and others' files."""

import gc
import shutil
import sys
import tempfile

import pytest
import torch
from litert_lm_builder import LitertLmFileBuilder, TfLiteModelType
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

import edgeproof
from edgeproof.checkpoint.tokenizer import user
from edgeproof.checks.divergence import kl_between
from edgeproof.checks.verdict import judge
from edgeproof.config.gates import BUDGETS
from edgeproof.errors import RunnerError
from edgeproof.formats.litertlm import format as target
from edgeproof.formats.litertlm.checking import gpu, runtime
from edgeproof.formats.litertlm.container import ACTIVATION_TYPE, Container
from edgeproof.formats.litertlm.running.adapter import find_adapter
from edgeproof.formats.litertlm.running.runner import EngineRunner
from edgeproof.formats.litertlm.writing import matrices
from edgeproof.formats.litertlm.writing.attention import Attention
from edgeproof.formats.litertlm.writing.positions import Positions
from edgeproof.quantize.model import quantize_model
from tests.formats.litertlm.files import CONTEXT, changed, exported, failures, subject_of, written
from tests.formats.test_usage import blocks, printed_by, talkative, visible
from tests.jobs import build, random_tokens
from tests.models import save, tiny_model
from tests.vocabularies import pieces, with_sentencepiece

pytestmark = pytest.mark.in_process
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="The software adapter is Vulkan's.")
ROUNDED = {"base": "litertlm-q8", "methods": []}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    return build(save(talkative(), root / "tiny"), "litertlm-q8")


def quantised(source, folder, recipe=ROUNDED):
    export = exported(source, folder, recipe)
    quantize_model(target.network(export), export.recipe, None)
    return export


def verified(file, source, monkeypatch, **options):
    """Without the software adapter, which takes seconds to start."""
    monkeypatch.setattr(gpu, "find_adapter", lambda: None)
    monkeypatch.setattr(runtime, "measure", lambda *arguments: {})
    return edgeproof.verify(file, source, **options)


@on_linux
def test_a_model_passes_every_gate_in_the_engine(made):
    manifest = made.manifest
    assert manifest.status == "passed", manifest.reason
    passed = {check.name for check in manifest.checks if check.status == "passed"}
    assert passed >= {
        "KL after one long prompt",
        "stop tokens",
        runtime.ANSWERS,
        gpu.HEADROOM,
        gpu.KL,
    }
    assert min(manifest.metrics[key] for key in ("prefill_tok_s", "decode_tok_s", "ram_mb")) > 0
    assert manifest.metrics["download_mb"] == manifest.files[target.MODEL].size / 1e6


def test_the_cards_python_prints_what_load_generates(made, tmp_path):
    folder = shutil.copytree(made.folder, tmp_path / "copy")
    card = (folder / "README.md").read_text(encoding="utf-8")
    code = dict(blocks(card))
    assert code.keys() == {"kotlin", "swift", "python", "json"}
    assert "No phone's GPU has run it" in card
    expected = visible(edgeproof.load(folder).generate("Hello.", max_tokens=12))
    assert expected
    assert visible(printed_by([sys.executable, "-c", code["python"]], folder)).startswith(expected)
    assert sorted(folder.iterdir()) == [
        folder / each.name for each in sorted(made.folder.iterdir())
    ]


def test_a_bare_file_chats_and_leaves_no_copy(made, tmp_path, monkeypatch):
    bare = shutil.copy(made.folder / target.MODEL, tmp_path / "Tuned.LITERTLM")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    model = edgeproof.load(bare)
    model.generate("A secret.", max_tokens=2)
    assert not [path for path in scratch.rglob("*") if path.is_file()]
    del model
    gc.collect()
    assert not list(scratch.iterdir())


def every_token(positions):
    return positions.g.constant(torch.ones(positions.tokens))


FAULTS = {
    "padding enters a convolution": ("lfm2", Positions, "real", property(every_token), "parity"),
    "padding enters the delta rule": (
        "qwen3_5",
        Positions,
        "real",
        property(every_token),
        "parity",
    ),
    "the window is lost": (
        "mistral",
        Attention,
        "_window",
        lambda self, window, real=Attention._window: real(self, CONTEXT),
        "parity",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_model_fails(tiny, tmp_path, monkeypatch, fault):
    family, owner, name, broken, gate = FAULTS[fault]
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, broken)
        file = written(exported(tiny(family), tmp_path / "work", context=128))
    result = verified(file, tiny(family), monkeypatch, budget="fp32")
    assert result.status == "failed"
    assert result.reason.startswith(gate)


def test_negative_scales_are_refused_in_the_engines_words(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "_half_scales", lambda rows: -rows.scales.half())
    export = quantised(tiny("llama"), tmp_path / "work", {"base": "litertlm-q4", "methods": []})
    with pytest.raises(RunnerError, match="LiteRT-LM cannot"):
        EngineRunner(written(export), 0).feed([5, 6])


def test_a_channel_beside_a_recurrent_state_fails(tiny, tmp_path, monkeypatch):
    def with_thoughts(metadata):
        metadata.channels.add(channel_name="thought", start="<think>", end="</think>")

    monkeypatch.setattr(gpu, "find_adapter", lambda: None)
    monkeypatch.setattr(runtime, "measure", lambda *arguments: {})
    export = exported(tiny("lfm2"), tmp_path / "work")
    file = changed(written(export), tmp_path / "other.litertlm", with_thoughts)
    found = runtime.check_runtime(subject_of(file, export))
    assert failures(found.measurements).keys() == {runtime.RETURNS}


def test_a_conversation_that_answers_otherwise_fails(tiny, tmp_path):
    export = exported(tiny("llama"), tmp_path / "work")
    file = written(export)
    runner = EngineRunner(file, 0)
    assert runtime.check_answers(subject_of(file, export), runner).status == "passed"
    common = range(5, 200)
    other = changed(file, tmp_path / "m.litertlm", lambda m: m.suppress_tokens.ids.extend(common))
    assert "in turn 1" in runtime.check_answers(subject_of(other, export), runner).detail


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """Its residual stream is far past fp16's range, as Gemma 3's is."""
    root = tmp_path_factory.mktemp("overflowing")
    model = tiny_model("llama")
    for name, weight in model.named_parameters():
        if any(part in name for part in ("embed_tokens", "o_proj", "down_proj")):
            weight.data *= 1e5
    return quantised(save(model, root / "tiny"), root / "work")


@on_linux
@pytest.mark.parametrize("activations", ["fp32", "fp16"])
def test_a_model_that_overflows_needs_the_fp32_that_it_asks_for(overflowing, tmp_path, activations):
    file = written(overflowing)
    assert Container(file).decoder().labels[ACTIVATION_TYPE] == "fp32"
    file = changed(file, tmp_path / "m.litertlm", labels={ACTIVATION_TYPE: activations})
    subject = subject_of(file, overflowing)
    found = (gpu.check_headroom(subject), gpu.check_on_adapter(subject, EngineRunner(file, 0)))
    expected = ["not applicable", "passed"] if activations == "fp32" else ["failed", "failed"]
    assert [judge(each, BUDGETS["8bit"]).status for each in found] == expected


@on_linux
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_fp16_keeps_positions_that_it_cannot_count(tiny, tmp_path, family):
    export = exported(tiny(family), tmp_path / "work", context=2304)
    file = changed(written(export), tmp_path / "m.litertlm", labels={ACTIVATION_TYPE: "fp16"})
    tokens = random_tokens(2200 if family == "gemma4" else 40)
    actual = gpu.logits_on_adapter(find_adapter(), file, 0, tokens, 4)
    expected = export.model(torch.tensor([tokens])).logits[0, -4:].detach()
    assert 1e-9 < kl_between(expected, actual) < 1e-3


@pytest.mark.parametrize(("changes", "asked"), [({}, None), ({"fp32_activations": True}, "fp32")])
def test_fp32_is_asked_for_only_where_it_is_needed(tiny, tmp_path, changes, asked):
    file = written(quantised(tiny("llama"), tmp_path / "work", ROUNDED | changes))
    assert Container(file).decoder().labels.get(ACTIVATION_TYPE) == asked


def test_a_file_of_googles_builder_with_sentencepiece_chats(tiny, tmp_path):
    """It gives its tokens as text, and its turns as prefixes with no template."""
    export = exported(with_sentencepiece(tiny("llama"), tmp_path / "tiny"), tmp_path / "work")
    metadata = LlmMetadata(max_num_tokens=CONTEXT)
    metadata.start_token.token_str = "<s>"
    metadata.stop_tokens.add().token_str = "</s>"
    metadata.prompt_templates.user.prefix = "[INST] "
    metadata.prompt_templates.user.suffix = " [/INST]"
    (tmp_path / "metadata.pb").write_bytes(metadata.SerializeToString())
    (tmp_path / "tokenizer.model").write_bytes(pieces())
    (tmp_path / "model.tflite").write_bytes(Container(written(export)).decoder().content())
    builder = LitertLmFileBuilder()
    builder.add_llm_metadata(str(tmp_path / "metadata.pb"))
    builder.add_sentencepiece_tokenizer(str(tmp_path / "tokenizer.model"))
    builder.add_tflite_model(str(tmp_path / "model.tflite"), TfLiteModelType.PREFILL_DECODE)
    with (tmp_path / "theirs.litertlm").open("wb") as stream:
        builder.build(stream)

    model = edgeproof.load(tmp_path / "theirs.litertlm")
    ids = model.encode("Name a river.")
    assert export.tokenizer.decode(ids, special=True).replace(" ", "") == (
        export.tokenizer.render([user("Name a river.")]).replace(" ", "")
    )
    expected = export.model(torch.tensor([ids])).logits[0, -1].detach()
    torch.testing.assert_close(model.logits("Name a river."), expected, atol=1e-4, rtol=0)
    assert model.generate("Name a river.", max_tokens=4)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda content: b"", "is not a LiteRT-LM file"),
        (lambda content: content[:40], "the header of .* cannot be read"),
        (lambda content: content[: len(content) // 2], "is cut short"),
        (lambda content: content[:16384] + bytes(len(content)), "cannot be read"),
    ],
)
def test_a_damaged_file_is_named(made, tmp_path, damage, said):
    file = tmp_path / "model.litertlm"
    file.write_bytes(damage((made.folder / target.MODEL).read_bytes()))
    with pytest.raises(RunnerError, match=said):
        edgeproof.load(file)
