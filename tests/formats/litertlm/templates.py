"""Tokenizers with released chat templates, and with each template's marks as tokens."""

import json
import re
from importlib.metadata import distribution

import tokenizers

from edgeproof.checkpoint.tokenizer import Tokenizer
from tests.models import save_tokenizer

MARK = re.compile(r"""<\|"\|>|<[^<>\s'"{}+~]{1,40}>|\[/?[A-Z_]{4,}\]""")
FURTHER_STOPS = ["<|tool_response>"]
"""Gemma 4's generation config lists it."""


def released(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def with_template(template, folder):
    save_tokenizer(folder, template)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(list(dict.fromkeys(MARK.findall(template))))
    backend.save(str(folder / "tokenizer.json"))
    stops = [backend.token_to_id(each) for each in FURTHER_STOPS if each in template]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return Tokenizer(folder)
