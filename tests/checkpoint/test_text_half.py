import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from edgeproof.checkpoint.modalities import dropped_modalities
from edgeproof.publish.card import write_card
from tests.artifacts import manifest
from tests.checkpoint.test_fine_tunes import assert_same, loaded
from tests.jobs import planned
from tests.models import randomise, save, tiny_config, tiny_model

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
QWEN |= {"out_hidden_size": 64, "num_position_embeddings": 4}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
WHOLES = {
    "idefics3": ("llama", {}, VISION),
    "mistral3": ("ministral3", {}, VISION | {"model_type": "pixtral"}),
    "lfm2_vl": ("lfm2", {}, VISION | {"model_type": "siglip2_vision_model"}),
    "gemma4": ("gemma4", {}, VISION | {"num_key_value_heads": 1, "head_dim": 16}),
    "qwen3_5": ("qwen3_5", {}, QWEN),
    # transformers has no language model of this text half.
    "qwen3_vl": (
        "qwen3_vl_text",
        {"rope_parameters": MROPE},
        QWEN | {"deepstack_visual_indexes": []},
    ),
}


def whole(kind):
    family, changes, vision = WHOLES[kind]
    text = tiny_config(family, **changes).to_dict()
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(vision))
    torch.manual_seed(0)
    return randomise(transformers.AutoModelForImageTextToText.from_config(config))


@pytest.mark.parametrize("kind", WHOLES)
def test_the_text_half_gives_the_whole_models_logits_with_or_without_an_adapter(tmp_path, kind):
    model = whole(kind)
    assert_same(loaded(save(model, tmp_path / "base")), model)
    targets = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]
    lora = peft.LoraConfig(target_modules=targets[:-1], init_lora_weights=False)
    (tuned := peft.get_peft_model(model, lora)).save_pretrained(tmp_path / "adapter")
    assert_same(loaded(tmp_path / "adapter", tmp_path / "base"), tuned)


@pytest.mark.parametrize(
    ("halves", "dropped"),
    [
        ({"vision_config": VISION, "audio_config": None, "audio_token_id": 9}, "images"),
        ({"vision_config": VISION, "audio_config": {"hidden_size": 8}}, "images or audio"),
        ({"thinker_config": {"audio_config": {"hidden_size": 8}}}, "audio"),
        ({"text_config": {"hidden_size": 8}, "image_token_id": 9}, "images"),
        ({"image_token_index": 9}, None),
        ({}, None),
    ],
)
def test_what_is_dropped_is_named(halves, dropped):
    warning = f"Only the text half of mine is converted. The file takes no {dropped}."
    assert dropped_modalities("mine", halves) == ((warning,) if dropped else ())


def test_the_plan_and_the_card_say_that_vision_is_dropped(tmp_path):
    base = save(model := whole("idefics3"), tmp_path / "seeing")
    lora = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "tuned")
    for source in (base, {"model": str(tmp_path / "tuned"), "base": str(base)}):
        (warning,) = planned(source).warnings
        assert warning.endswith("is converted. The file takes no images.")
    write_card(tmp_path, manifest(warnings=(warning, "<b>")))
    card = (tmp_path / "README.md").read_text()
    assert f"**Warning.** {warning}\n\n**Warning.** &#60;b&#62;\n\n## Use" in card


def test_an_adapter_on_stacked_experts(tmp_path):
    model = tiny_model("qwen3_moe", num_local_experts=4, num_experts_per_tok=2)
    save(model, tmp_path / "base")
    stacked = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    lora = peft.LoraConfig(
        target_modules=["q_proj"], target_parameters=stacked, init_lora_weights=False
    )
    (tuned := peft.get_peft_model(model, lora)).save_pretrained(tmp_path / "adapter")
    assert_same(loaded(tmp_path / "adapter", tmp_path / "base"), tuned)


def test_a_per_layer_table_is_not_widened_for_an_adapter_or_for_a_few_fp32_tensors(tmp_path):
    path = save(tiny_model("gemma3n").bfloat16(), tmp_path / "base") / "model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    tensors["model.norm.weight"] = torch.rand(64)
    save_file(tensors, path)
    model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, dtype=torch.float32)

    def check(ours, theirs):
        assert_same(ours, theirs)
        assert ours.model.embed_tokens_per_layer.weight.dtype == torch.bfloat16

    check(loaded(path.parent), model)
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(model, lora)).save_pretrained(tmp_path / "adapter")
    check(loaded(tmp_path / "adapter", path.parent), tuned)
