"""ExecuTorch's own tokenizer, and React Native's template engine, give the training's ids."""

import json
import random
import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest
from tokenizers import Regex, decoders, models, normalizers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

import edgeproof
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.probes import passage
from edgeproof.checks.token_ids import CHATS
from edgeproof.errors import InputError
from edgeproof.formats.executorch.checking.tokenizer import NAME, check_native, refuse_unreadable
from edgeproof.formats.executorch.format import check_runtime
from edgeproof.formats.executorch.running.native_tokenizer import run_native
from edgeproof.formats.executorch.writing.tokenizer import for_runner, write_for_runner
from edgeproof.formats.interface import Subject
from edgeproof.formats.onnx.running import javascript
from edgeproof.formats.onnx.running.programs import find_node
from edgeproof.stages.execute import run_stage
from edgeproof.workspace import Workspace
from tests.formats.test_onnx import TOOLS
from tests.jobs import build, planned
from tests.models import TEMPLATE, save_tokenizer
from tests.vocabularies import (
    HEADED,
    INSTRUCT,
    edit,
    shift_ids,
    shipped,
    with_rules,
    with_sentencepiece,
)

pytestmark = pytest.mark.in_process
START = "text that starts with neither a space nor a special token"
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)


@pytest.fixture
def spaced(tiny, tmp_path):
    """A folder with a SentencePiece vocabulary and the rules that are given."""

    def make(template=INSTRUCT, **rules):
        source = with_sentencepiece(tiny("llama"), tmp_path / "model", chat_template=template)
        return Tokenizer(with_rules(shipped(source, tmp_path / "out").path.parent, **rules))

    return make


@pytest.fixture
def byte_level(tmp_path):
    def make(**rules):
        save_tokenizer(tmp_path)
        return Tokenizer(with_rules(tmp_path, **rules))

    return make


def random_texts(special):
    draw = random.Random(0)
    parts = [*passage("prose").split()[:30], *" " * 20, "\n", "é", "雪", "1", "234", "😀", *special]
    return ["".join(draw.choices(parts, k=draw.randrange(1, 12))) for _ in range(200)]


def assert_runner_agrees(source, texts, stated=()):
    with for_runner(source) as mended:
        chats = [mended.render(*chat) for chat in CHATS.values() if source.template]
        ids, _ = run_native(mended.path, texts + chats, [])
        found = check_native(mended, source)
        assert ids == [mended.encode(text) for text in texts + chats]
    expected = [source.chat(*chat) for chat in CHATS.values() if source.template]
    assert ids == [source.encode(text) for text in texts] + expected
    assert found.status == "passed", found.detail
    assert all(kind in found.detail for kind in stated)
    assert bool(found.detail) == bool(stated), found.detail


@pytest.mark.parametrize("template", [INSTRUCT, HEADED], ids=["BOS first", "text first"])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_metaspace(spaced, scheme, split, template):
    rule = pre.Metaspace(prepend_scheme=scheme, split=split)
    decoder = decoders.Sequence(
        [decoders.Metaspace(prepend_scheme=scheme), decoders.ByteFallback()]
    )
    source = spaced(
        template, pre_tokenizer=pre.Sequence([rule]) if split else rule, decoder=decoder
    )
    texts = random_texts(["<s>", "</s>"])
    if scheme == "first":
        texts = [text for text in texts if text.startswith((" ", "<"))]
    assert_runner_agrees(source, texts, [START] if scheme == "first" else [])


def test_a_model_with_no_template_has_plain_text_right(spaced):
    assert_runner_agrees(spaced(None), random_texts([]), ["a word right after a special token"])


def test_the_rules_of_a_converted_sentencepiece_model(spaced):
    normalizer = normalizers.Sequence(
        [
            normalizers.Strip(left=False),
            normalizers.Replace(" ", "▁"),
            normalizers.Replace(Regex(r"\A▁"), "▁▁"),
        ]
    )
    steps = [pre.Metaspace(split=False), pre.Split(Regex("234|th"), "isolated")]
    source = spaced(normalizer=normalizer, pre_tokenizer=pre.Sequence(steps))
    assert_runner_agrees(source, random_texts(["</s>"]))


@pytest.mark.parametrize("form", ["NFC", "NFKC"])
def test_accents_survive(byte_level, form):
    source = byte_level(normalizer=getattr(normalizers, form)())
    texts = ["café", unicodedata.normalize(form, passage("languages"))]
    assert_runner_agrees(source, texts, ["not in Unicode's composed form"])


@pytest.mark.parametrize(
    "rule", [pre.Split(Regex(r"\d{1,3}|e"), "isolated"), pre.Split(" ", "merged_with_next")]
)
def test_splits_that_the_runner_lacks(byte_level, rule):
    source = byte_level(pre_tokenizer=pre.Sequence([rule, BYTES]))
    assert_runner_agrees(source, random_texts(["<eos>"]))


LINE_ENDS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
CAPITALS, SMALL = (rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
BY_CASE = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{CAPITALS}*{SMALL}+|{CAPITALS}+{SMALL}*)(?i:'s|'ll)?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{LINE_ENDS}"
)


@pytest.mark.parametrize(
    "rule",
    [pre.Split(Regex(PRETOKENIZE_REGEX), "isolated"), pre.Split(Regex(BY_CASE), "removed", True)],
    ids=["with marks, as Qwen3.5", "by case and inverted, as Phi-4-mini"],
)
def test_newer_families_splits(byte_level, rule):
    source = byte_level(pre_tokenizer=pre.Sequence([rule, BYTES]))
    assert_runner_agrees(source, random_texts(["<eos>", "THe", "tHe", "'LL", "हिंदी", ".\n/"]))


def test_runs_of_spaces_that_are_added_tokens_too(spaced):
    """As in Gemma 3."""
    path = spaced(normalizer=normalizers.Replace(" ", "▁"), pre_tokenizer=None).path
    file = json.loads(path.read_text())
    model, run = file["model"], len(file["model"]["vocab"])
    model["vocab"]["▁▁"] = run
    model["merges"].insert(0, ["▁", "▁"])
    token = file["added_tokens"][0] | {"id": run, "content": "▁▁", "special": False}
    edit(path, model=model, added_tokens=[*file["added_tokens"], token])
    source = Tokenizer(path.parent)
    assert "differs on code" in check_native(source, source).detail
    assert_runner_agrees(source, random_texts(["</s>"]), ["stands for a space"])


def test_a_token_that_no_merge_makes_is_stated(tmp_path):
    save_tokenizer(tmp_path)
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    model["vocab"]["zqz"] = len(model["vocab"])
    edit(tmp_path / "tokenizer.json", model=model)
    assert_runner_agrees(Tokenizer(tmp_path), [], ["['zqz'] for ['z', 'q', 'z']"])


@pytest.mark.in_children
def test_the_check_fails_on_files_that_were_not_mended(spaced, byte_level):
    accents, metaspace = byte_level(normalizer=normalizers.NFC()), spaced()
    assert "for ['Ã', '©'" in check_native(accents, accents).detail
    assert "Unsupported PreTokenizer type: Metaspace" in check_native(metaspace, metaspace).detail
    with for_runner(metaspace) as mended:
        with_rules(mended.path.parent, decoder=metaspace.backend.decoder)
        assert check_native(mended, metaspace).detail.startswith("it writes 'Twowords,")


def test_the_runtime_gate_reads_the_tokenizer_beside_the_file(tiny, tmp_path):
    shift_ids(shutil.copytree(tiny(), tmp_path / "copy"))
    subject = Subject(tmp_path / "copy/model.pte", 128, Tokenizer(tiny()), None, tmp_path)
    (found,) = check_runtime(subject).measurements
    assert (found.name, found.status) == (NAME, "failed")


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"normalizer": normalizers.Lowercase()}, "Unsupported Normalizer type: Lowercase"),
        ({"model": models.WordLevel({"a": 0}, "a")}, "only BPE, and this is WordLevel"),
        (
            {"pre_tokenizer": pre.Sequence([pre.Split(Regex("e"), "merged_with_previous"), BYTES])},
            r"differs on a chat with a question \(\['e', ",
        ),
    ],
)
@pytest.mark.in_children
def test_what_cannot_be_mended_is_refused(byte_level, rules, cause):
    with pytest.raises(InputError, match=cause):
        refuse_unreadable(byte_level(**rules))


@pytest.mark.in_children
def test_the_refusal_comes_before_quantising(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    plan = planned(with_rules(folder, normalizer=normalizers.Lowercase()), "xnnpack-8da4w")
    run_stage("export", plan, Workspace.open())
    with pytest.raises(InputError, match="ExecuTorch's runner cannot use this model's tokenizer"):
        run_stage("accept", plan, Workspace.open())


def test_a_qwen_passes_and_so_does_its_bare_file(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    edit(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", unk_token="<pad>")
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    outcome = build(folder)
    assert outcome.status == "passed", outcome.manifest.reason
    (check,) = (each for each in outcome.manifest.checks if each.name == NAME)
    assert "NFC" in check.detail
    result = edgeproof.verify(shutil.copy(outcome.folder / "model.pte", tmp_path), folder)
    assert result.status == "passed", result.reason


def test_a_metaspace_model_passes(tiny, tmp_path):
    outcome = build(with_sentencepiece(tiny("mistral"), tmp_path / "model", chat_template=HEADED))
    assert outcome.status == "passed", outcome.manifest.reason


TEMPLATES = {
    "prints BOS": TEMPLATE,
    "adds EOS": INSTRUCT,
    "in a macro": "{% macro end() %}{{ eos_token + pad_token }}{% endmacro %}" + "{{ end() }}",
    "blank lines": "\n\n  {% if true %}\n{{ bos_token }}{% endif %}\n a \n\n",
    "an indented start": "  {% if true %}{{ bos_token }}{% endif %}  ",
    "tests tools": "{% if tools is not none %}{{ tools[0].function.name }}{% endif %}" + TEMPLATE,
    "tool_use": {
        "default": "\n" + TEMPLATE + "\n  ",
        "tool_use": "{% macro named(t) %}{{ t.function.name }}{% endmacro %}"
        "{{ bos_token }}{{ named(tools[0]) }} {{ tools | tojson }}\n\n",
    },
}


def test_templates_in_react_native_and_in_transformers(tmp_path):
    def through_transformers(folder):
        loaded = AutoTokenizer.from_pretrained(folder)
        return [
            loaded.apply_chat_template(
                messages, tools, add_generation_prompt=answer, tokenize=False
            )
            for messages, answer, tools in CHATS.values()
        ]

    def through_react_native(folders):
        request = {
            "packages": str(javascript.install(TOOLS)),
            "folders": list(map(str, folders)),
            "chats": list(CHATS.values()),
        }
        command = [find_node(), Path(__file__).with_name("react_native.mjs")]
        return json.loads(subprocess.check_output(command, input=json.dumps(request), text=True))

    folders, expected = [tmp_path / name for name in TEMPLATES], []
    for folder, template in zip(folders, TEMPLATES.values(), strict=True):
        save_tokenizer(folder, None)
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        edit(folder / "tokenizer_config.json", chat_template=template, pad_token='"%}\\')
        expected.append(through_transformers(folder))
    before = through_react_native(folders)
    assert all(texts != right for texts, right in zip(before, expected, strict=True))
    for folder in folders:
        write_for_runner(Tokenizer(folder), folder)
    assert through_react_native(folders) == expected
    assert list(map(through_transformers, folders)) == expected
