"""Fine-tunes as trainers save them: each loads with the logits of training, or says why not."""

import copy
import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from edgeproof.checkpoint.load import load_model
from edgeproof.checkpoint.source import resolve
from edgeproof.errors import InputError
from edgeproof.workspace import Workspace
from tests.checkpoint.test_sources import as_4_bit, assert_converts_to, edit, multimodal
from tests.jobs import random_tokens
from tests.models import VOCABULARY, save, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TABLES = ["embed_tokens", "lm_head"]


def llama():
    return tiny_model("llama")


def loaded(folder, base=None):
    return load_model(resolve(str(folder), Workspace.open(), base and str(base)))


@torch.no_grad()
def assert_same(model, trained):
    last = model.config.vocab_size - 1
    tokens = torch.tensor([[*(token % last for token in random_tokens(30)), last]])
    expected = trained.eval()(input_ids=tokens).logits
    torch.testing.assert_close(model(tokens).logits, expected, atol=2e-4, rtol=0)


def rewrite(folder, change):
    (path,) = folder.glob("*.safetensors")
    save_file(change({key: x.clone() for key, x in load_file(path).items()}), path)


def rename(folder, pattern, replacement):
    rewrite(folder, lambda old: {re.sub(pattern, replacement, k): x for k, x in old.items()})


def train(root, make=tiny_model, rows=None, kind=peft.LoraConfig, **settings):
    """An adapter in root/adapter on root/base, with each trainable tensor moved."""
    model = make()
    model.name_or_path = str(save(model, root / "base"))
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    settings = {"target_modules": ["q_proj"]} | copy.deepcopy(settings)  # peft edits its lists.
    tuned = peft.get_peft_model(model, kind(**settings))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    tuned.save_pretrained(root / "adapter", save_embedding_layers=True if rows else "auto")
    return tuned


@pytest.mark.parametrize("make", [tiny_model, llama], ids=["tied", "untied"])
@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        ("^", "base_model.model."),
        ("^", "model."),
        ("^", "student.llm."),
        (r"(layers\.\d+)", r"\1._fsdp_wrapped_module._checkpoint_wrapped_module"),
        (r"^model\.", ""),
    ],
)
def test_names_with_a_wrappers_prefix_or_without_the_usual_one(
    tmp_path, make, pattern, replacement
):
    model = make()
    rename(save(model, tmp_path), pattern, replacement)
    assert_same(loaded(tmp_path), model)


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "learner."])
def test_a_multimodal_state_dict(tmp_path, prefix):
    model = multimodal()
    tensors = {prefix + key: x.clone() for key, x in model.state_dict().items()}
    rewrite(save(model, tmp_path), lambda _: tensors)
    assert_same(loaded(tmp_path), model)


def test_a_value_head_is_left_behind(tmp_path):
    model = llama()
    rename(save(model, tmp_path), "^", "pretrained_model.")
    rewrite(tmp_path, lambda old: old | {"v_head.summary.weight": torch.ones(1, 64)})
    assert_same(loaded(tmp_path), model)


def test_a_model_saved_without_its_head_needs_a_tied_one(tmp_path):
    assert_same(loaded(save(tiny_model().model, tmp_path / "tied")), tiny_model())
    with pytest.raises(InputError, match=r"lm_head.weight \[384, 64\].*without its head"):
        loaded(save(llama().model, tmp_path / "untied"))


def test_a_head_that_training_parted_from_a_tied_table(tmp_path):
    edit(save(llama(), tmp_path) / "config.json", tie_word_embeddings=True)
    model = loaded(tmp_path)
    assert_same(model, llama())
    assert not model.config.tie_word_embeddings


@pytest.mark.parametrize("archive", [True, False])
def test_a_tied_state_dict_in_either_of_torchs_formats(tmp_path, archive):
    (save(tiny_model(), tmp_path) / "model.safetensors").unlink()
    state, path = tiny_model().state_dict(), tmp_path / "pytorch_model.bin"
    torch.save(state, path, _use_new_zipfile_serialization=archive)
    model = loaded(tmp_path)
    assert_same(model, tiny_model())
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_16_bit_weights_stay_mapped_from_their_file(tmp_path):
    rename(save(llama().bfloat16(), tmp_path), "^", "_orig_mod.")
    model = loaded(tmp_path)
    spans = [
        range(*(int(end, 16) for end in line.split()[0].split("-")))
        for line in Path("/proc/self/maps").read_text().splitlines()
        if line.endswith(str(tmp_path / "model.safetensors"))
    ]
    for matrix in (each for each in model.parameters() if each.dim() == 2):
        assert matrix.dtype == torch.bfloat16
        assert any(matrix.data_ptr() in span for span in spans)


ADAPTERS = {
    "all-linear": {"target_modules": "all-linear"},
    "DoRA": {"use_dora": True},
    "rsLoRA with patterns": {
        "use_rslora": True,
        "rank_pattern": {"layers.0.self_attn.q_proj": 2},
        "alpha_pattern": {"layers.1.self_attn.q_proj": 40},
    },
    "PiSSA": {"init_lora_weights": "pissa"},
    "one layer": {"layers_to_transform": [1]},
    "a layer left out": {"exclude_modules": ["layers.0.self_attn.q_proj"]},
    "norms saved": {"modules_to_save": ["input_layernorm", "norm"]},
    "biases": {"make": lambda: tiny_model("qwen2"), "bias": "all"},
    "tables adapted": {"target_modules": TABLES},
    "tables adapted together": {"target_modules": TABLES, "ensure_weight_tying": True},
    "grown, saved": {"rows": 388, "modules_to_save": TABLES},
    "grown, saved, untied": {"rows": 388, "modules_to_save": TABLES, "make": llama},
    "grown, saved together": {"rows": 388, "modules_to_save": TABLES, "ensure_weight_tying": True},
    "grown, half saved": {"rows": 388, "modules_to_save": ["embed_tokens"]},
    "grown, untrained": {"rows": 448, "make": llama},
    "grown, adapted": {"rows": 388, "target_modules": TABLES, "make": llama},
    "grown, by token": {"rows": 388, "trainable_token_indices": [385, 387]},
    "cut": {"rows": 380},
    "IA3": {
        "kind": peft.IA3Config,
        "target_modules": ["v_proj", "down_proj"],
        "feedforward_modules": ["down_proj"],
    },
    "LoHa": {"kind": peft.LoHaConfig},
    "LoKr": {"kind": peft.LoKrConfig},
    "OFT": {"kind": peft.OFTConfig},
    "VeRA": {"kind": peft.VeraConfig, "r": 8},
    "multimodal, all-linear": {"make": multimodal, "target_modules": "all-linear"},
    "multimodal, by pattern": {
        "make": multimodal,
        "target_modules": r".*language_model\..*\.(q|down)_proj",
        "alpha_pattern": {r"language_model\.layers\.1\..*": 40},
    },
    "multimodal, by whole name": {
        "make": multimodal,
        "target_modules": ["model.language_model.layers.1.mlp.up_proj"],
        "modules_to_save": ["language_model.embed_tokens", "multi_modal_projector"],
    },
    "multimodal, a layer left out": {
        "make": multimodal,
        "exclude_modules": r".*(vision_tower|language_model\.layers\.0)\..*",
    },
    "multimodal, grown": {"make": multimodal, "rows": 388, "modules_to_save": TABLES},
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_gives_the_logits_of_training(tmp_path, kind):
    tuned = train(tmp_path, **ADAPTERS[kind])
    model = loaded(tmp_path / "adapter")
    assert_same(model, tuned)
    if "together" in kind or kind in ("cut", "grown, by token"):
        assert model.config.tie_word_embeddings


@pytest.mark.in_process
def test_added_tokens_reach_the_artifacts(tmp_path):
    tuned = train(tmp_path, rows=VOCABULARY + 2, modules_to_save=TABLES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(["<call>", "</call>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_converts_to(tmp_path / "adapter", tuned)


@pytest.mark.parametrize(
    ("make", "pattern", "replacement"),
    [
        (multimodal, r"model\.language_model\.", "language_model.model."),
        (multimodal, r"language_model\.", ""),
        (tiny_model, "^", "_orig_mod."),
        (tiny_model, r"^base_model\.model\.", ""),
        (tiny_model, r"model\.layers", "layers"),
        (tiny_model, r"\.weight", ".default.weight"),
    ],
)
def test_an_adapter_under_other_names(tmp_path, make, pattern, replacement):
    tuned = train(tmp_path, make)
    rename(tmp_path / "adapter", pattern, replacement)
    if make is multimodal:  # As transformers 4 spelt it.
        edit(
            tmp_path / "adapter/adapter_config.json",
            target_modules=r"language_model\.model\..*q_proj",
        )
    assert_same(loaded(tmp_path / "adapter"), tuned)


def test_an_adapters_config_imports_nothing(tmp_path):
    tuned = train(tmp_path)
    megatron = {"megatron_config": {"a": 1}, "megatron_core": "no_such_module"}
    edit(tmp_path / "adapter/adapter_config.json", **megatron)
    assert_same(loaded(tmp_path / "adapter"), tuned)


@pytest.mark.parametrize("named", ["../base-4bit", "/content/drive/base", "~nobody/base", None])
def test_a_base_that_cannot_be_used_is_asked_for(tmp_path, named):
    tuned, adapter = train(tmp_path), tmp_path / "adapter"
    small = shutil.copytree(tmp_path / "base", tmp_path / "base-4bit")
    as_4_bit(small)
    edit(adapter / "adapter_config.json", base_model_name_or_path=named)
    with pytest.raises(InputError, match=r"with `base` \(--base"):
        loaded(adapter)
    with pytest.raises(InputError, match="base-4bit, is quantised"):
        loaded(adapter, small)
    assert_same(loaded(adapter, tmp_path / "base"), tuned)


def test_only_an_adapter_takes_a_base(tiny):
    with pytest.raises(InputError, match=r"not an adapter\. Leave out `base`"):
        loaded(tiny(), tiny())


BESIDE = {
    "LoRA": {},
    "DoRA": {"use_dora": True},
    "rsLoRA with a pattern": {"use_rslora": True, "alpha_pattern": {"down_proj": 32}},
    "grown": {"rows": 388, "modules_to_save": TABLES},
    "multimodal": {"make": multimodal},
}


@pytest.mark.parametrize("whole", ["base", "merge"])
@pytest.mark.parametrize(
    ("kind", "named"),
    [*((kind, "/content/drive/base") for kind in BESIDE), ("LoRA", "../base"), ("LoRA", ".")],
)
def test_the_model_beside_an_adapter_is_told_by_its_weights(tmp_path, kind, named, whole):
    tuned = train(tmp_path, target_modules="all-linear", **BESIDE[kind])
    both = tmp_path / "adapter"
    if whole == "base":
        shutil.copytree(tmp_path / "base", both, dirs_exist_ok=True)
        save_file(load_file(tmp_path / "base/model.safetensors"), both / "model.safetensors")
    else:
        save(copy.deepcopy(tuned).merge_and_unload(), both)
    edit(both / "adapter_config.json", base_model_name_or_path=named)
    assert_same(loaded(both), tuned)
    assert_same(loaded(both, tmp_path / "base"), tuned)


@pytest.mark.parametrize(
    "settings",
    [{"lora_alpha": 1}, ADAPTERS["LoHa"], ADAPTERS["PiSSA"] | {"target_modules": "all-linear"}],
    ids=["a faint LoRA", "LoHa", "PiSSA"],
)
def test_a_model_beside_an_adapter_that_cannot_be_told_is_refused(tmp_path, settings):
    tuned = train(tmp_path, **settings)
    both = shutil.copytree(tmp_path / "base", tmp_path / "adapter", dirs_exist_ok=True)
    assert_same(loaded(both), tuned)  # They are the files of the base that it names.
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(InputError, match="do not show whether the adapter is merged"):
        loaded(both)
    assert_same(loaded(both, both), tuned)


def test_a_merge_that_kept_only_its_adapters_config(tmp_path):
    merged, both = train(tmp_path).merge_and_unload(), tmp_path / "adapter"
    (save(merged, both) / "adapter_model.safetensors").unlink()
    assert_same(loaded(both), merged)


def emptied(folder):
    rewrite(folder, lambda old: {key: torch.empty(0) for key in old})


def settings(**changes):
    return lambda folder: edit(folder / "adapter_config.json", **changes)


def on_base(**changes):
    return lambda folder: tiny_model(**changes).save_pretrained(folder.with_name("base"))


def as_mlx(folder):
    (folder / "adapter_model.safetensors").rename(folder / "adapters.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"fine_tune_type": "lora"}))


ADAPTER_REFUSALS = {
    r"lora_A.weight is \[0\], expected \[8, 64\].*ZeRO-3": emptied,
    "holds no tensors.*ZeRO-3": lambda folder: rewrite(folder, lambda _: {}),
    r"lora_A.weight is \[8, 64\], expected \[8, 96\].*--base": on_base(hidden_size=96),
    r"lacks 2 tensor.*layers.2.self_attn.q_proj.lora_A.weight \[8, 64\]": on_base(
        num_hidden_layers=3, layer_types=["full_attention"] * 3
    ),
    "no place for 2 tensor.*layers.1": on_base(num_hidden_layers=1, layer_types=["full_attention"]),
    "MLX adapter.*mlx_lm.fuse": as_mlx,
    "no adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
    "PROMPT_TUNING adapter": settings(peft_type="PROMPT_TUNING"),
    "adapter for SEQ_2_SEQ_LM": settings(task_type="SEQ_2_SEQ_LM"),
    "peft cannot merge.*aLoRA": settings(alora_invocation_tokens=[7]),
}


@pytest.mark.parametrize("cause", ADAPTER_REFUSALS)
def test_an_adapter_is_refused_with_its_cause(tmp_path, cause):
    train(tmp_path)
    ADAPTER_REFUSALS[cause](tmp_path / "adapter")
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path / "adapter")


def test_added_tokens_whose_rows_were_not_saved_are_refused(tmp_path):
    train(tmp_path, llama, rows=388, target_modules=["embed_tokens"])
    with pytest.raises(InputError, match="adds 4 tokens, but lacks their rows"):
        loaded(tmp_path / "adapter")


def test_a_merge_that_changes_the_logits_is_refused(tmp_path, monkeypatch):
    train(tmp_path)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(InputError, match="other logits once merged"):
        loaded(tmp_path / "adapter")


def only_shards(folder):
    (folder / "model.safetensors").rename(folder / "zero_to_fp32.py")


def whole_state(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"epoch": 3, "state_dict": {}}, folder / "pytorch_model.bin")


MODEL_REFUSALS = {
    r"embed_tokens.weight is \[0\], expected \[384, 64\].*ZeRO-3": emptied,
    r"is \[24576\], expected \[384, 64\].*FSDP": lambda folder: rewrite(
        folder, lambda old: {key: x.flatten() for key, x in old.items()}
    ),
    "DeepSpeed ZeRO checkpoint": only_shards,
    "trainer's whole state": whole_state,
    "adapter's layers unmerged": lambda folder: rename(folder, "q_proj", "q_proj.base_layer"),
    r"lacks 2 .*q_proj.weight \[64, 64\].*no place for 2 .*wq.weight \[64, 64\]": lambda folder: (
        rename(folder, "q_proj", "wq")
    ),
}


@pytest.mark.parametrize("cause", MODEL_REFUSALS)
def test_a_model_is_refused_with_its_cause(tiny, tmp_path, cause):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    MODEL_REFUSALS[cause](folder)
    with pytest.raises(InputError, match=cause):
        loaded(folder)
