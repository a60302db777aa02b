"""The tokenizer, template, BOS and stop tokens in a file, and each way in which they go wrong."""

import shutil

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, pre_tokenizers

import edgeproof
from edgeproof.checkpoint.tokenizer import assistant, user
from edgeproof.checks.decoding import greedy
from edgeproof.checks.probes import passage
from edgeproof.checks.reference import Reference, write_reference
from edgeproof.checks.turns import check_turns
from edgeproof.errors import InputError
from edgeproof.formats.gguf import format as target
from edgeproof.formats.gguf.library import Llama
from edgeproof.formats.gguf.prompts import BOS, IDS, TEMPLATE, check_prompts
from edgeproof.formats.gguf.runner import GgufRunner
from tests import models
from tests.formats.gguf.files import CONTEXT, changed, exported, written
from tests.vocabularies import HEADED, edit, with_rules, with_sentencepiece

BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="module")
def good(tiny, tmp_path_factory):
    export = exported(tiny("qwen2"), tmp_path_factory.mktemp("gguf") / "work")
    return written(export), export


def failures(file, source):
    checks = check_prompts(Llama(file), source)
    return {each.name: each.detail for each in checks if each.status == "failed"}


def converted(source, tmp_path):
    export = exported(source, tmp_path / "work")
    target.accept(export)
    file = written(export)
    assert not failures(file, export.tokenizer)
    return Llama(file), export.tokenizer


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({}, {}),
        ({"ggml__merges": ["t h"]}, {IDS: "it differs on a chat", TEMPLATE: "with a question"}),
        ({"chat_template": None}, {TEMPLATE: "the file has no chat template"}),
        ({"chat_template": models.TEMPLATE.replace("\n", " ", 1)}, {TEMPLATE: "it gives ['Ġ"}),
        (
            {"chat_template": models.TEMPLATE.replace("in messages", "in messages[-2:]")},
            {TEMPLATE: "with several turns"},
        ),
        (  # Python's Jinja has this filter.
            {"chat_template": models.TEMPLATE.replace("m.content", "m.content | wordwrap(999)")},
            {TEMPLATE: "wordwrap", BOS: "wordwrap"},
        ),
        (
            {"chat_template": "{{ bos_token }}" + models.TEMPLATE},
            {BOS: "a chat starts with 2 BOS, and had 1", TEMPLATE: "<bos>"},
        ),
        ({"ggml__add_bos_token": False}, {BOS: "plain text starts with 0 BOS, and had 1"}),
        ({"ggml__add_eos_token": True}, {BOS: "every prompt ends in <eos>", TEMPLATE: "<eos>"}),
    ],
)
def test_each_fault_is_named(good, tmp_path, changes, found):
    failed = failures(changed(good[0], tmp_path / "other.gguf", **changes), good[1].tokenizer)
    assert failed.keys() == found.keys()
    assert all(text in failed[name] for name, text in found.items()), failed


def retrained(folder, splitter):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.pre_tokenizer = pre_tokenizers.Sequence([splitter, BYTES])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=models.VOCABULARY,
        special_tokens=models.SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([passage("code"), "one.\n\n(two" * 50], trainer)
    return with_rules(folder, model=backend.model, pre_tokenizer=backend.pre_tokenizer)


def test_an_unknown_tokenizer_gets_the_splitter_that_gives_its_ids(tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    retrained(source, pre_tokenizers.Split(Regex(QWEN), "isolated"))
    llama, tokenizer = converted(source, tmp_path)
    assert llama.metadata("tokenizer.ggml.pre") == "qwen2"
    (file,) = tokenizer.path.parent.glob("*.gguf")
    assert IDS in failures(changed(file, tmp_path / "other.gguf", ggml__pre="gpt-2"), tokenizer)


def test_a_tokenizer_that_no_splitter_fits_is_refused(tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    retrained(source, pre_tokenizers.Split(Regex(r"[\s\S]{5}"), "isolated"))
    with pytest.raises(InputError, match=r"llama\.cpp cannot use this model's tokenizer: it diff"):
        converted(source, tmp_path)


def test_added_tokens_are_read_and_a_new_end_of_turn_stops(tmp_path):
    template = models.TEMPLATE.replace("<end_of_turn>", "<done>{{ pad_token }}")
    source = models.save(models.tiny_model("llama", vocab_size=400), tmp_path / "phi3", template)
    backend = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    backend.add_special_tokens(["<done>"])
    backend.add_tokens([AddedToken("Acme Corp", normalized=False)])
    backend.save(str(source / "tokenizer.json"))
    llama, tokenizer = converted(source, tmp_path)
    assert llama.encode("<done>Acme Corp") == [384, 385]
    assert 384 in llama.stop_ids
    (file,) = tokenizer.path.parent.glob("*.gguf")
    endless = changed(file, tmp_path / "endless.gguf", ggml__eot_token_id=None)
    assert 384 not in GgufRunner(endless, CONTEXT).stop_ids


def test_more_stop_tokens_than_a_file_holds_are_refused(tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    edit(source / "generation_config.json", eos_token_id=[1, 50, 51, 52])
    with pytest.raises(InputError, match="no room for the stop token"):
        converted(source, tmp_path)


@pytest.mark.parametrize(
    ("family", "settings", "space", "bos"),
    [
        ("llama", {"legacy": True}, "true", "true"),
        ("llama", {}, "false", "true"),
        ("llama", {"legacy": True, "chat_template": HEADED}, "true", "false"),
        ("gemma2", {"chat_template": None}, "true", "true"),
    ],
    ids=["a space after BOS", "none after BOS", "chats without BOS", "no template"],
)
def test_sentencepiece_has_the_trainings_spaces_and_bos(
    tiny, tmp_path, family, settings, space, bos
):
    source = with_sentencepiece(tiny(family), tmp_path / "source", **settings)
    llama, tokenizer = converted(source, tmp_path)
    assert llama.metadata("tokenizer.ggml.model") == "llama"
    keys = ("tokenizer.ggml.add_space_prefix", "tokenizer.ggml.add_bos_token")
    assert tuple(map(llama.metadata, keys)) == (space, bos)
    held = edgeproof.load(tokenizer.path.parent)._tokenizer
    assert held.decode(held.encode("Two wörds,\nor 3")) == "Two wörds,\nor 3"


def test_a_bare_file_chats_with_its_own_tokenizer_and_template(good, tmp_path):
    file, export = good
    model, source = edgeproof.load(shutil.copy(file, tmp_path)), export.tokenizer
    chat = [user("Name a river."), assistant("The Nile."), user("Café?")]
    assert model.encode(chat) == source.chat(chat)
    expected = greedy(GgufRunner(file, CONTEXT), source.chat(chat), source.stop_ids, 12)
    text = source.decode(expected, special=True).rstrip("\ufffd")
    assert model.generate(chat, max_tokens=12) == text != ""


def test_a_prompt_cache_that_keeps_an_abandoned_answer_fails(good, tmp_path, monkeypatch):
    file, export = good
    write_reference(export.model, export.tokenizer, CONTEXT, None, tmp_path)
    probes, runner = Reference(tmp_path, export.model).probes, GgufRunner(file, CONTEXT)
    assert check_turns(runner, probes).value == 0

    def keeping(position):
        GgufRunner.go_back(runner, min(position + 1, len(runner.tokens)) if position else 0)

    monkeypatch.setattr(runner, "go_back", keeping)
    assert check_turns(runner, probes).value > 0.1
