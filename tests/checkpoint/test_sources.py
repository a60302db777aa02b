"""Checkpoints as people really have them: each converts to the right logits, or is refused."""

import json
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from edgeproof import formats
from edgeproof.checkpoint.load import load_model
from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.errors import InputError
from tests.jobs import build, largest_kl, lowered, planned, random_tokens
from tests.models import (
    BOS,
    END_OF_TURN,
    EOS,
    TEMPLATE,
    randomise,
    save,
    save_tokenizer,
    tiny_config,
    tiny_model,
)
from tests.vocabularies import checkpoint_of

pytestmark = pytest.mark.in_process
AWQ_AT_8_BITS = {"base": "awq", "methods": [], "bits_per_weight": 9, "calibration_tokens": 512}
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def assert_converts_to(folder, model):
    for recipe, name, limit in (
        ("xnnpack-fp32", "executorch", 1e-8),
        ("onnx-fp32", "onnx", 1e-8),
        (AWQ_AT_8_BITS, "awq", 0.02),
    ):
        (file,) = formats.FORMATS[name].model_files(lowered(folder, recipe))
        runner = formats.get(name).load(file, 128)
        assert largest_kl(runner, model, random_tokens(60), [7, 1]) < limit


def edit(path, **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not ...}))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "my modèle")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_sharded_in_any_type_whatever_the_config_says(tmp_path, dtype):
    model = tiny_model(hidden_size=96)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    save(model, tmp_path, max_shard_size="50KB")
    edit(tmp_path / "config.json", dtype="bfloat16")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_converts_to(tmp_path, model.float())


def test_pytorch_model_bin(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_converts_to(folder, tiny_model())


@pytest.mark.parametrize("pickled", [False, True])
def test_the_tensors_say_whether_it_is_quantised_and_not_the_config(folder, tmp_path, pickled):
    packed = shutil.copytree(folder, tmp_path / "packed")
    as_4_bit(packed)
    edit(folder / "config.json", quantization_config=BITSANDBYTES)
    for each in (folder, packed) if pickled else ():
        torch.save(load_file(each / "model.safetensors"), each / "pytorch_model.bin")
        (each / "model.safetensors").unlink()
    tokens = torch.tensor([random_tokens(9)])
    logits = load_model(checkpoint_of(folder))(tokens).logits
    torch.testing.assert_close(logits, tiny_model()(tokens).logits)
    with pytest.raises(InputError, match="packed is already quantised"):
        load_model(checkpoint_of(packed))


def test_a_trainers_files_are_neither_hashed_nor_shipped(folder):
    keys = planned(folder).stage_keys
    shutil.copytree(folder, folder / "checkpoint-500")
    for name in ("optimizer.pt", "training_args.bin", "trainer_state.json"):
        (folder / name).write_text("{}")
    assert planned(folder).stage_keys == keys
    edit(folder / "tokenizer_config.json", name_or_path=str(folder))
    edit(folder / "config.json", _name_or_path=str(folder))
    (folder / "LICENSE.txt").write_text("Terms")
    (folder / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: MIT\r\n---\r\n")
    outcome = build(folder)
    assert (outcome.manifest.name, outcome.manifest.source.license) == ("my-modele", "mit")
    assert {path.name for path in outcome.folder.iterdir()} == {
        *("model.pte", "manifest.json", "README.md", "LICENSE.txt", "config.json", "report.html"),
        *(
            "generation_config.json",
            "tokenizer.json",
            "tokenizer_config.json",
            "chat_template.jinja",
        ),
    }
    assert not any(
        str(folder.parent).encode() in path.read_bytes() for path in outcome.folder.iterdir()
    )
    assert (outcome.folder / "tokenizer.json").read_bytes() == (
        folder / "tokenizer.json"
    ).read_bytes()


def test_symlinks_into_the_hub_cache(tiny, tmp_path):
    (snapshot := tmp_path / "models--me--tuned/snapshots/abc123").mkdir(parents=True)
    for path in tiny().iterdir():
        (snapshot / path.name).symlink_to(path)
    assert planned(snapshot).job.name == "tuned"
    assert_converts_to(snapshot, tiny_model())
    assert not any(path.is_symlink() for path in lowered(snapshot).iterdir())


def test_configs_saved_with_a_bom(folder):
    for name in (
        "config.json",
        "tokenizer_config.json",
        "generation_config.json",
        "chat_template.jinja",
    ):
        (folder / name).write_text(
            (folder / name).read_text(), encoding="utf-8-sig", newline="\r\n"
        )
    assert_converts_to(folder, tiny_model())
    settings = json.loads((lowered(folder) / "tokenizer_config.json").read_text())
    assert settings["chat_template"].endswith(f"\n{TEMPLATE}")


def test_a_config_from_transformers_4(folder):
    scaling = {"rope_type": "linear", "factor": 8.0}
    old = {
        "rope_theta": 3e5,
        "rope_local_base_freq": 500.0,
        "rope_scaling": scaling,
        "sliding_window_pattern": 2,
    }
    gone = dict.fromkeys(
        ("rope_parameters", "layer_types", "dtype", "_sliding_window_pattern"), ...
    )
    edit(folder / "config.json", torch_dtype="float32", **old, **gone)
    rope = {
        "full_attention": scaling | {"rope_theta": 3e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    }
    assert_converts_to(folder, tiny_model(rope_parameters=rope))


def multimodal():
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Gemma3Config(
        text_config=tiny_config(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    config.eos_token_id = [EOS, 9]
    return randomise(transformers.Gemma3ForConditionalGeneration(config))


def test_the_text_half_of_a_multimodal_checkpoint(tmp_path):
    model = multimodal()
    assert_converts_to(save(model, tmp_path), model)
    assert Tokenizer(lowered(tmp_path)).stop_ids == [EOS, 9, END_OF_TURN]


@pytest.mark.parametrize(
    ("make", "targets"),
    [
        (tiny_model, ["q_proj", "down_proj"]),
        (tiny_model, ["v_proj", "lm_head"]),
        (multimodal, ["q_proj"]),
    ],
)
def test_a_lora_adapter_is_merged_into_its_base(tmp_path, make, targets):
    base = make()
    save(base, tmp_path / "base")
    tokens = torch.tensor([random_tokens(9)])
    before = base(tokens).logits
    tuned = get_peft_model(
        base, LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    )
    assert (tuned(tokens).logits - before).abs().max() > 0.05
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    edit(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="../base")
    assert_converts_to(tmp_path / "adapter", tuned)


def test_stop_tokens_are_gathered_from_every_file(folder):
    edit(folder / "config.json", eos_token_id=None)
    edit(folder / "generation_config.json", eos_token_id=[7, 8])
    artifact = lowered(folder)
    expected = [7, 8, EOS, END_OF_TURN]
    assert formats.get("executorch").load(artifact / "model.pte", 128).stop_ids == expected
    assert json.loads((artifact / "generation_config.json").read_text())["eos_token_id"] == expected


@pytest.mark.parametrize(
    ("template", "bos", "start"),
    [(TEMPLATE, "<bos>", [BOS]), (None, "<bos>", [BOS]), (None, None, []), (None, "<eos>", [EOS])],
    ids=["template writes BOS", "no template", "no BOS", "BOS is EOS"],
)
def test_a_prompt_has_bos_once_where_the_model_needs_it(tmp_path, template, bos, start):
    outcome = build(save(tiny_model(), tmp_path, template, bos))
    assert outcome.status == "passed", outcome.manifest.reason
    tokens = Tokenizer(outcome.folder).chat([user("Hi")])
    assert [token for token in tokens if token in (BOS, EOS)] == tokens[: len(start)] == start
    assert json.loads((outcome.folder / "tokenizer_config.json").read_text())[
        "add_bos_token"
    ] == bool(start)


def tensors(change):
    def damage(folder):
        weights = {
            name: each.clone() for name, each in load_file(folder / "model.safetensors").items()
        }
        change(weights)
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    return damage


def config(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


def as_4_bit(folder):
    """As bitsandbytes packs a matrix."""
    packed = {"model.layers.0.mlp.up_proj.weight": torch.zeros(4096, 1, dtype=torch.uint8)}
    tensors(lambda weights: weights.update(packed))(folder)
    edit(folder / "config.json", quantization_config=BITSANDBYTES)


def replace_weights(name, write):
    def damage(folder):
        data = (folder / "model.safetensors").read_bytes()
        (folder / "model.safetensors").unlink()
        write(folder / name, data)

    return damage


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


NORM = "model.norm.weight"
REFUSALS = {
    f"lacks 1 tensor.*{NORM}": tensors(lambda weights: weights.pop(NORM)),
    "no place for 1 tensor.*score": tensors(
        lambda weights: weights.update({"score.weight": torch.ones(2)})
    ),
    f"wrong shape for 1 tensor.*{NORM}": tensors(
        lambda weights: weights.update({NORM: torch.ones(3)})
    ),
    f"{NORM} holds NaN": tensors(lambda weights: weights[NORM][:1].fill_(torch.nan)),
    "truncated or damaged": replace_weights(
        "model.safetensors", lambda path, data: path.write_bytes(data[:-99])
    ),
    "git lfs pull": replace_weights(
        "model.safetensors",
        lambda path, _: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    ),
    "GGUF": replace_weights("model.gguf", lambda path, _: path.write_bytes(b"GGUF")),
    "pickled code is never run": replace_weights(
        "pytorch_model.bin", lambda path, _: torch.save({"x": Payload(path.with_name("ran"))}, path)
    ),
    "already quantised": as_4_bit,
    "quantised. Use the original": config(quantization_config={"quant_method": "bitnet"}),
    "Only decoder": config(architectures=["BertForQuestionAnswering"], model_type="bert"),
    "needs remote code": config(model_type="novel", auto_map={"AutoConfig": "novel.Config"}),
    "context: 128 is beyond the 100 positions": config(max_position_embeddings=100),
    "not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "tokenizer.json cannot be read": lambda folder: (folder / "tokenizer.json").write_text("{}"),
    "resize_token_embeddings": lambda folder: tiny_model(vocab_size=300).save_pretrained(folder),
    "chat template": lambda folder: save_tokenizer(folder, template="{% broken"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refused_with_its_cause(folder, cause):
    REFUSALS[cause](folder)
    with pytest.raises(InputError, match=cause):
        lowered(folder)
    assert not (folder / "ran").exists()
