"""Model cards, and the notice that some licences require beside them."""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from huggingface_hub.repocard_data import ModelCardData
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from edgeproof.checkpoint.files import LEGAL_FILE
from edgeproof.formats import FORMATS
from edgeproof.kinds import kind_of
from edgeproof.publish.figures import (
    CLOSENESS,
    changes,
    figure,
    figures,
    number,
    percent,
    setting,
    trimming_costs,
)
from edgeproof.publish.places import variant_of
from edgeproof.publish.proof import is_least
from edgeproof.records.base import Record
from edgeproof.records.manifest import Manifest, Source
from edgeproof.text.markdown import as_text

CARD = "README.md"
SEAL = b"\n<!-- edgeproof keeps this page current until it is edited. "


class Notice(Record):
    text: str
    """What the licence requires in a file called Notice."""
    credit: str | None = None
    """What it requires in the documentation."""


def _as_text(value: object) -> str:
    """Every value that a template prints stays text, on one line, unless it is marked `safe`."""
    return str(value) if isinstance(value, Markup) else as_text(str(value))


def _shell_words(words: Sequence[object]) -> Markup:
    """For a fenced command. A line's end is escaped, as llama.cpp's flags and JSON read it."""
    quoted = (shlex.quote(f"{word}".replace("\n", "\\n")) for word in words)
    return Markup(" ".join(quoted))


TEMPLATES = Environment(
    loader=ChoiceLoader(
        [PackageLoader("edgeproof.publish"), PackageLoader("edgeproof", "formats")]
    ),
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters.update(number=number, percent=percent, setting=setting, variant=variant_of)
# For a fenced block: exact, and with its texts' line ends escaped, so that none closes the fence.
TEMPLATES.filters.update(json=lambda value, indent=None: Markup(json.dumps(value, indent=indent)))
TEMPLATES.filters.update(shell=_shell_words, changes=changes, trimming_costs=trimming_costs)
TEMPLATES.filters.update(closeness=CLOSENESS.get, figure=figure)
TEMPLATES.tests.update(least=is_least)
TEMPLATES.globals.update(formats=FORMATS)


def write_card(folder: Path, manifest: Manifest) -> None:
    notices = _notices([manifest])
    if notices:
        _write_notice(folder, notices)
    metrics = dict(manifest.metrics)
    if manifest.quantization:
        metrics["bits_per_weight"] = manifest.quantization.bits_per_weight
    files = [path.name for path in folder.iterdir()]
    card = TEMPLATES.get_template("card.md.jinja").render(
        tag=FORMATS[manifest.recipe["format"]].tag(manifest, files),
        manifest=manifest,
        metadata=_metadata([manifest]),
        figures=figures(metrics),
        notices=notices,
        files=files,
        legal=sorted(path.name for path in folder.iterdir() if LEGAL_FILE.fullmatch(path.name)),
    )
    _replace(folder / CARD, card.encode())


def overview(cards: Mapping[str, Manifest]) -> bytes:
    """The card of a place that holds several artifacts, given each by the path of its own card."""
    manifests = list(cards.values())
    template = TEMPLATES.get_template("overview.md.jinja")
    text = template.render(cards=cards, metadata=_metadata(manifests), notices=_notices(manifests))
    return text.encode()


def front_page(cards: Mapping[str, Manifest]) -> bytes:
    """An overview that ends in its own digest, so that an owner's edit is noticed and kept."""
    return _sealed(overview(cards))


def is_front_page(content: bytes) -> bool:
    return content == _sealed(content.rpartition(SEAL)[0])


def _sealed(text: bytes) -> bytes:
    return text + SEAL + hashlib.sha256(text).hexdigest().encode() + b" -->\n"


def _sources(manifest: Manifest) -> list[Source]:
    return [source for source in (manifest.source, manifest.source.base) if source]


def _notices(manifests: Sequence[Manifest]) -> list[Notice]:
    required = json.loads((files("edgeproof.publish") / "notices.json").read_bytes())
    licenses = {(source.license or "").lower() for each in manifests for source in _sources(each)}
    licenses |= {each.license or "" for each in manifests}
    return [Notice(**entry) for name, entry in required.items() if name in licenses]


def _write_notice(folder: Path, notices: list[Notice]) -> None:
    # NOTICE and Notice are one file on macOS and Windows, so add to the source's own.
    own = sorted(path for path in folder.iterdir() if path.name.lower() == "notice")
    kept = own[0].read_bytes() if own else b""
    missing = [text for each in notices if (text := each.text.encode()) not in kept]
    if missing:
        paragraphs = filter(None, [kept.rstrip(), *missing])
        _replace(own[0] if own else folder / "Notice", b"\n\n".join(paragraphs) + b"\n")


def _replace(path: Path, content: bytes) -> None:
    path.unlink(missing_ok=True)  # It may be a link to the source's file.
    path.write_bytes(content)


def _metadata(manifests: Sequence[Manifest]) -> str:
    bases = set()
    tags = {"edgeproof"}
    for manifest in manifests:
        bases.update([source.name for source in _sources(manifest) if source.revision][:1])
        tags.update([manifest.recipe["format"], manifest.source.model_type])
        if manifest.recipe["bits"] < 32:
            tags.add(f"{manifest.recipe['bits']}-bit")
    libraries = {FORMATS[manifest.recipe["format"]].library for manifest in manifests}
    quantized = all(each.source.revision and each.recipe["bits"] < 32 for each in manifests)
    names = sorted(filter(_is_word, bases))
    licences = {_licence(manifest) for manifest in manifests}
    license, name, link = licences.pop() if len(licences) == 1 else (None, None, None)
    return ModelCardData(
        base_model=names[0] if len(names) == 1 else names or None,
        base_model_relation="quantized" if quantized and names else None,
        library_name=libraries.pop() if len(libraries) == 1 else None,
        license=license,
        license_name=name,
        license_link=link,
        pipeline_tag=kind_of(manifests[0]).hub_tag,
        tags=sorted(filter(_is_word, tags)),
    ).to_yaml()


def _licence(manifest: Manifest) -> tuple[str | None, str | None, str | None]:
    """Id, name and link, as the model's owner has stated them. Its base's are not its own."""
    source = manifest.source
    own = source.license and source.license.lower()
    if manifest.license not in (None, own) or not own:
        return manifest.license, None, None
    name = (source.license_name or "").lower()
    link = source.license_link or ""
    return (
        own if _is_word(own) else "other",
        name if re.fullmatch(r"[a-z0-9.-]+", name) else None,
        link if re.fullmatch(r"https://[!-~]+", link) or LEGAL_FILE.fullmatch(link) else None,
    )


def _is_word(text: str) -> bool:
    return re.fullmatch(r"\w[\w./+-]*", text, re.ASCII) is not None
