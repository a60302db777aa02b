"""Mistral's `tekken.json` is only a vocabulary. Its library adds BOS and writes the chats."""

from collections.abc import Collection
from typing import Any

from edgeproof.checkpoint.files import VOCABULARY_FILE
from edgeproof.errors import InputError

SETTINGS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
    "add_bos_token": True,
}
"""What mistral-common does with every such file."""
SAVE = (
    "from transformers.integrations.mistral import convert_tekken_tokenizer as convert; "
    "convert('tekken.json').save_pretrained('.')"
)


def is_tekken_only(names: Collection[str]) -> bool:
    return list(filter(VOCABULARY_FILE.fullmatch, names)) == ["tekken.json"]


def check_has_template(model: str, names: Collection[str], settings: dict[str, Any]) -> None:
    has_template = settings.get("chat_template") or any("chat_template" in name for name in names)
    if is_tekken_only(names) and not has_template:
        raise InputError(
            f"{model} has only tekken.json, which holds no chat template. Put the model's "
            "chat_template.jinja beside it, or have Mistral's library write one: in its folder, "
            f'run `pip install mistral-common` and `python -c "{SAVE}"`.'
        )
