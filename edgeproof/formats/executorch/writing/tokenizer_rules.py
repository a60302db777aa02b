"""Restate the rules of a tokenizer.json in those that ExecuTorch's tokenizer has, and has right."""

import re
from collections.abc import Iterator
from typing import Any

from tokenizers import Regex, pre_tokenizers

from edgeproof.checks.probes import passage

Rule = dict[str, Any]
PARTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}
MARK = "\ufdd0"
"""Unicode keeps this code point for a program's own use."""
START = r"(?<![\s\S])"
r"""The runner's first regex engine finds `\A` again after every match. This picks its second."""


def restated(file: dict[str, Any], chats: bool) -> dict[str, Any]:
    """`chats` says whether prompts come from a template. What cannot be restated is left."""
    old = {part: list(_steps(file[part], key)) for part, key in PARTS.items()}
    new: dict[str, list[Rule]] = {
        "normalizer": [each for step in old["normalizer"] for each in _normalizer(step)],
        "pre_tokenizer": [],
        "decoder": [each for step in old["decoder"] for each in _decoder(step)],
    }
    added = [each for each in file["added_tokens"] if not _merged_from_spaces(each, file["model"])]
    for step in old["pre_tokenizer"]:
        if step["type"] != "Metaspace":
            new["pre_tokenizer"].append(_split(step) if step["type"] == "Split" else step)
            continue
        space = step["replacement"]
        scheme = step["prepend_scheme"]
        new["normalizer"].append(_replace(" ", space))
        # The runner cannot tell the start of the text from the end of a special token.
        if scheme == "always" or (scheme == "first" and not chats):
            prepend = {"type": "Prepend", "prepend": MARK}
            new["normalizer"] += [prepend, _replace(MARK + space, space), _replace(MARK, space)]
        if step["split"]:
            new["pre_tokenizer"].append(_words(space))
        # Or the tokenizers library would look for them with the space that was just added.
        added = [each | {"normalized": False} for each in added]
    changes: dict[str, Any] = {"added_tokens": added}
    for part, key in PARTS.items():
        # The runner refuses an empty sequence.
        if new[part] != old[part] or not new[part]:
            changes[part] = {"type": "Sequence", key: new[part]} if new[part] else None
    return file | changes


def _steps(step: Rule | None, key: str) -> Iterator[Rule]:
    if step and step["type"] == "Sequence":
        for each in step[key]:
            yield from _steps(each, key)
    elif step:
        yield step


def _merged_from_spaces(token: Rule, model: Rule) -> bool:
    """Gemma lists its runs of spaces as added tokens too, and the runner never merges into one."""
    unmatched = "▁" in token["content"] and not (token["special"] or token["normalized"])
    return unmatched and token["content"] in model["vocab"]


def _normalizer(step: Rule) -> list[Rule]:
    match step:
        case {"type": "NFC" | "NFKC"}:  # Its NFC strips accents. Typed text is composed already.
            return []
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            ends = {START + r"\s+": left, r"\s+(?![\s\S])": right}
            return [_replace(end, "", "Regex") for end, is_stripped in ends.items() if is_stripped]
        case {"type": "Replace", "pattern": {"Regex": pattern}}:
            anchored = re.sub(r"\\.", lambda m: START if m[0] == r"\A" else m[0], pattern)
            return [_replace(anchored, step["content"], "Regex")]
    return [step]


def _split(step: Rule) -> Rule:
    match step:
        case {"behavior": "MergedWithNext", "invert": False, "pattern": {"String": text}} if (
            len(text) == 1
        ):
            return _words(text)
        case {"behavior": "Isolated", "pattern": {"Regex": pattern}}:
            # The runner drops whatever lies between a regex's matches.
            between = pre_tokenizers.Split(Regex(pattern), "removed")
            if between.pre_tokenize_str(passage("code") + passage("languages")):
                return _isolated(rf"(?:{pattern})|[\s\S]+?(?=(?:{pattern})|\z)")
    return step


def _decoder(step: Rule) -> list[Rule]:
    """The runner decodes one token at a time, so it would strip the space from every word."""
    if step["type"] == "Metaspace":
        return [_replace(step["replacement"], " ")]
    return [] if step["type"] == "Strip" else [step]


def _replace(old: str, new: str, kind: str = "String") -> Rule:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def _isolated(pattern: str) -> Rule:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _words(space: str) -> Rule:
    space = re.escape(space)
    return _isolated(f"{space}[^{space}]*|[^{space}]+")
