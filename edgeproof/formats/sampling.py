"""The source's sampling settings, for servers whose own defaults are others than transformers'."""

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.tokenizer import Tokenizer

TYPES: dict[str, type] = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
}


def sampling_of(source: Tokenizer) -> dict[str, float]:
    """The sampling settings, by transformers' names. A model that asks for none is greedy."""
    generation = read_json(source.path.with_name("generation_config.json"))
    stated = {
        key: kind(generation[key])
        for key, kind in TYPES.items()
        if type(generation.get(key)) in (int, float)
    }
    samples = generation.get("do_sample", "temperature" in stated)
    settings = {"temperature": 1.0, "repetition_penalty": 1.0} | stated
    return settings if samples else settings | {"temperature": 0.0}
