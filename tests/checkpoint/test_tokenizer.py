"""Whatever its spelling, a source ships the ids and templates that it was trained with."""

import base64
import json
import shutil

import pytest
import sentencepiece
import tokenizers
from peft import LoraConfig, get_peft_model
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer

from edgeproof.checkpoint.files import write_json
from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.checks.probes import passage
from edgeproof.checks.token_ids import CHATS
from edgeproof.errors import InputError
from tests.models import BOS, TEMPLATE, VOCABULARY, save_tokenizer, tiny_model
from tests.vocabularies import (
    INSTRUCT,
    PIECES,
    checkpoint_of,
    edit,
    pieces,
    shipped,
    with_rules,
    with_sentencepiece,
    without_tokenizer,
)

OTHER = "{% for m in messages %}{{ m.role }} says {{ m.content }}{{ eos_token }}{% endfor %}"
TOOL_USE = "Tools: {{ tools | tojson }}\n" + TEMPLATE
TEXT = passage("code") + passage("languages") + "cafe\u0301"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def assert_as_loaded(tokenizer, source):
    """As its files are written, and through AutoTokenizer."""
    expected, again = map(AutoTokenizer.from_pretrained, (source, tokenizer.path.parent))
    assert tokenizer.plain(TEXT) == expected(TEXT).input_ids == again(TEXT).input_ids
    assert tokenizer.special == expected.special_tokens_map == again.special_tokens_map
    for messages, answer, tools in CHATS.values():
        options = {"tools": tools, "add_generation_prompt": answer}
        ids = expected.apply_chat_template(messages, **options).input_ids
        assert tokenizer.chat(messages, answer, tools) == ids
        assert again.apply_chat_template(messages, **options).input_ids == ids


def make_slow(folder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    added = backend.get_added_tokens_decoder()
    edit(
        folder / "tokenizer_config.json",
        tokenizer_class="GPT2Tokenizer",
        unk_token="<pad>",
        added_tokens_decoder={i: {"content": t.content, "special": True} for i, t in added.items()},
    )


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_model_spaces_as_legacy_says(tiny, tmp_path, family, legacy):
    added = {PIECES: {"content": "<turn>", "special": True, "normalized": False}}
    source = with_sentencepiece(
        tiny(family), tmp_path / "model", legacy=legacy, added_tokens_decoder=added
    )
    tokenizer = shipped(source, tmp_path / "out")
    assert_as_loaded(tokenizer, source)
    original = sentencepiece.SentencePieceProcessor(model_proto=pieces())
    assert tokenizer.plain("Bread needs salt.") == original.encode(
        "Bread needs salt.", add_bos=True
    )
    first, second, *_ = tokenizer.encode("<turn>the")
    assert (first, tokenizer.backend.id_to_token(second).startswith("▁")) == (PIECES, legacy)


@pytest.fixture
def tekken(tiny, tmp_path):
    """Special tokens first, then the bytes, then one merge."""
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    spellings = [*(bytes([byte]) for byte in range(256)), b"Hi"]
    file = {
        "config": {"pattern": r"\s?\S+|\s+", "default_num_special_tokens": 8, "version": "v7"},
        "vocab": [{"token_bytes": base64.b64encode(each).decode()} for each in spellings],
        "special_tokens": [{"rank": at, "token_str": text} for at, text in enumerate(special)],
    }
    folder = without_tokenizer(tiny("mistral"), tmp_path / "model")
    write_json(folder / "tekken.json", file)
    return folder


def test_tekken_gets_the_bos_and_special_tokens_of_mistrals_library(tekken, tmp_path):
    (tekken / "chat_template.jinja").write_text(INSTRUCT)
    tokenizer, hi, space = shipped(tekken, tmp_path / "out"), 8 + 256, 8 + ord(" ")
    again = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.plain("Hi") == again("Hi").input_ids == [1, hi]
    assert tokenizer.chat([user("Hi"), assistant("Hi")]) == [1, 3, space, hi, space, 4, hi, 2]


def test_tekken_without_a_template_is_refused(tekken):
    with pytest.raises(InputError, match=r"holds no chat template.*mistral-common"):
        checkpoint_of(tekken)


def test_vocab_and_merges(folder, tmp_path):
    make_slow(folder)
    assert_as_loaded(shipped(folder, tmp_path / "out"), folder)


@pytest.mark.parametrize("spelling", ["list", "files"])
def test_named_templates(folder, tmp_path, spelling):
    if spelling == "list":
        (folder / "chat_template.jinja").unlink()
        both = {"default": TEMPLATE, "tool_use": TOOL_USE, "../../escape": OTHER}
        listed = [{"name": name, "template": text} for name, text in both.items()]
        edit(folder / "tokenizer_config.json", chat_template=listed)
    else:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(TOOL_USE)
    tokenizer = shipped(folder, tmp_path / "out")
    assert_as_loaded(tokenizer, folder)
    assert tokenizer.render(*CHATS["tools"]).startswith('Tools: [{"type": "function"')
    assert {path.name for path in tmp_path.glob("out/*")} == {
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_a_processors_template(folder, tmp_path):
    (folder / "chat_template.jinja").unlink()
    write_json(folder / "chat_template.json", {"chat_template": OTHER})
    assert shipped(folder, tmp_path / "out").render([user("Hi")]) == "user says Hi<eos>"


@pytest.fixture
def adapter(folder, tmp_path):
    """With no tokenizer, on a base that has tokenizer.json and chat_template.jinja."""
    tuned = get_peft_model(tiny_model("llama"), LoraConfig(r=2, target_modules=["q_proj"]))
    tuned.save_pretrained(tmp_path / "adapter")
    edit(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(folder))
    return tmp_path / "adapter"


def test_an_adapters_own_tokenizer_wins_in_any_spelling(adapter, tiny, tmp_path):
    own = with_sentencepiece(tiny("llama"), tmp_path / "own")
    for name in ("tokenizer.model", "tokenizer_config.json"):
        shutil.copy(own / name, adapter)
    assert_as_loaded(shipped(adapter, tmp_path / "out"), own)


def test_an_adapters_added_tokens(adapter, folder, tmp_path):
    own = AutoTokenizer.from_pretrained(folder)
    own.add_tokens(["<call>"])
    own.save_pretrained(adapter)
    assert shipped(adapter, tmp_path / "out").encode("<call>") == [VOCABULARY]


@pytest.mark.parametrize("file", [None, "chat_template.jinja", "tokenizer_config.json"])
def test_an_adapter_with_no_vocabulary_has_its_bases(adapter, folder, tmp_path, file):
    if file:
        text = json.dumps({"chat_template": OTHER}) if file.endswith("json") else OTHER
        (adapter / file).write_text(text)
    tokenizer, base = shipped(adapter, tmp_path / "out"), Tokenizer(folder)
    assert (tokenizer.template, tokenizer.special) == (OTHER if file else TEMPLATE, base.special)
    assert tokenizer.plain(TEXT) == base.plain(TEXT)


def test_a_trainers_truncation_and_padding_are_not_shipped(folder, tmp_path):
    clean = (folder / "tokenizer.json").read_bytes()
    backend = tokenizers.Tokenizer.from_buffer(clean)
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    backend.save(str(folder / "tokenizer.json"))
    assert shipped(folder, tmp_path / "out").path.read_bytes() == clean


def test_the_saved_rules_win_over_those_of_the_class(folder, tmp_path):
    """As in SmolLM2, whose GPT2Tokenizer would leave out the step that splits digits."""
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    with_rules(folder, pre_tokenizer=pre_tokenizers.Sequence(steps), normalizer=normalizers.NFKC())
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    trained = Tokenizer(folder).plain(TEXT)
    assert AutoTokenizer.from_pretrained(folder)(TEXT).input_ids != trained
    assert shipped(folder, tmp_path / "out").plain(TEXT) == trained


def test_legacy_false_wins_over_the_saved_rules(tiny, tmp_path):
    source = with_sentencepiece(tiny("llama"), tmp_path / "model")
    AutoTokenizer.from_pretrained(source).save_pretrained(source)
    old = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    with_rules(source, normalizer=old, pre_tokenizer=None)
    edit(source / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)
    assert_as_loaded(shipped(source, tmp_path / "out"), source)


def test_a_class_for_another_kind_of_vocabulary(folder, tmp_path):
    edit(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer", legacy=False)
    tokenizer = shipped(folder, tmp_path / "out")
    again = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.plain(TEXT) == again(TEXT).input_ids == Tokenizer(folder).plain(TEXT)


def test_files_saved_with_a_bom_and_crlf(folder, tmp_path):
    make_slow(folder)
    clean = shipped(folder, tmp_path / "clean")
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json", "chat_template.jinja"):
        text = (folder / name).read_text()
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    tokenizer = shipped(folder, tmp_path / "out")
    assert (tokenizer.path.read_bytes(), tokenizer.template) == (clean.path.read_bytes(), TEMPLATE)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("tokenizer.model", b"noise", "tokenizer.model cannot be read"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("vocab.json", b'{"a": 0}', "makes no usable tokenizer of vocab.json"),
    ],
)
def test_an_unusable_vocabulary(tiny, tmp_path, name, data, cause):
    (without_tokenizer(tiny("gemma"), tmp_path / "model") / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        shipped(tmp_path / "model", tmp_path / "out")


def test_a_template_that_is_not_utf8(folder, tmp_path):
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-16")
    with pytest.raises(InputError, match=r"chat_template\.jinja is not UTF-8"):
        shipped(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ m.content }}", "ab||"),
        ("{{ '' + m.content }}", "ab||"),
        ("{{ 'call' if m.content is none else m.content[-1].text }}", "b|call|"),
    ],
    ids=["would print them", "would raise", "knows them"],
)
def test_null_and_list_content(tmp_path, content, expected):
    loop = "{% for m in messages if m.content != 'Question' and m.content != 'Answer' %}"
    save_tokenizer(tmp_path, loop + content + "|{% endfor %}")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert Tokenizer(tmp_path).render([user(parts), assistant(None)]) == expected


def test_any_error_in_a_template_is_the_inputs(tmp_path):
    save_tokenizer(tmp_path, "{% if tools %}{{ tools + 1 }}{% endif %}")
    with pytest.raises(InputError, match="chat template rejected"):
        Tokenizer(tmp_path).render(*CHATS["tools"])


def test_a_chat_with_no_template_is_plain_text(tiny, tmp_path):
    source = with_sentencepiece(tiny("llama"), tmp_path / "model", chat_template=None)
    tokenizer = shipped(source, tmp_path / "out")
    assert tokenizer.chat([user("the end")]) == tokenizer.plain("the end")
    save_tokenizer(tmp_path, None)
    assert Tokenizer(tmp_path).chat([user("a")]) == [BOS, *Tokenizer(tmp_path).encode("a")]
    assert "Oslo" in Tokenizer(tmp_path).render(CHATS["a tool call"].messages[1:2])
