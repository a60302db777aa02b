import os
from functools import partial
from html import unescape

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from edgeproof.checkpoint.licence import stated_licence
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.publish.card import overview, write_card
from edgeproof.records.manifest import Check
from tests.artifacts import MODEL_FILES, contents, manifest

HOSTILE = "<img src=x> **b** [l](http://x.test) `c` | d\n\n# h\n---\nlicense: mit \x1b[2J {{ 1 }}"


def card_of(folder, described):
    (folder / "tiny-Q8_0.gguf").touch()
    write_card(folder, described)
    return ModelCard((folder / "README.md").read_text(encoding="utf-8"))


def from_source(**changes):
    return manifest(source=manifest().source.but(**changes))


def test_a_card_has_metadata_figures_and_what_was_not_checked(tmp_path):
    card = card_of(tmp_path, manifest("xnnpack-8da4w"))
    assert card.data.to_dict() == {
        "base_model": "acme/tiny",
        "base_model_relation": "quantized",
        "library_name": "executorch",
        "license": "apache-2.0",
        "pipeline_tag": "text-generation",
        "tags": ["4-bit", "edgeproof", "executorch", "gemma3_text"],
    }
    checked, unchecked = card.text.split("## Not checked")
    for row in ("0.02 ± 0.001", "| Bits per weight | 4.5 |", "| embedding | 28.3 |", "93.0%"):
        assert row in checked
    assert "| parity | mean KL | passed | 0.02 | at most 0.05 |" in checked
    assert "| top-1 | passed | 0.93 | at least 0.88 |" in checked
    assert "changed" not in checked
    assert "browser" not in checked
    assert "browser: wasm: not run (no Chromium)" in unchecked
    assert "None" not in card.text
    assert "Made with edgeproof 0.1.0, executorch 1.6.0." in card.text


@pytest.mark.parametrize("recipe", MODEL_FILES)
def test_each_recipe_has_its_runtime_s_snippet(tmp_path, recipe):
    expected = {
        "xnnpack": "TextLLMRunner",
        "pt2": "torch.export.load",
        "litertlm": "litert_lm.Engine",
        "gguf": "llama-cli -m",
        "onnx": f'dtype: "{recipe.removeprefix("onnx-")}"',
        "awq": "gptqmodel" if recipe == "awq-gemm" else "compressed-tensors",
    }
    assert (
        expected[recipe.partition("-")[0]] in card_of(tmp_path, manifest(recipe, metrics={})).text
    )


def test_changed_limits_are_marked_and_a_pass_keeps_its_note(tmp_path):
    passed = partial(Check, gate="parity", status="passed", value=0.6)
    described = manifest(
        checks=[
            passed(name="agreement", limit=0.5, key="min_top1"),
            passed(name="ratio", limit=2, key="max_late_ratio", detail="differs on NFD text"),
        ],
        gates={"min_top1": 0.5, "max_late_ratio": 2, "identical_greedy": True},
        changed_limits={"min_top1": 0.88, "identical_greedy": False},
    )
    text = card_of(tmp_path, described).text
    assert "8bit budget: identical_greedy is true, not false; min_top1 is 0.5, not 0.88." in text
    assert "| agreement | passed | 0.6 | at least 0.5 **(changed)** |  |\n" in text
    assert "| ratio | passed | 0.6 | at most 2 | differs on NFD text |\n" in text


def test_a_custom_licence_is_carried_from_the_source_s_card(tmp_path):
    keys = {"license": "other", "license_name": "acme-1.0", "license_link": "https://a.test/terms"}
    lines = "".join(f"{key}: {value}\r\n" for key, value in keys.items())
    (tmp_path / "README.md").write_text(f"---\r\n{lines}---\r\n", encoding="utf-8-sig")
    source = Checkpoint(name="m", revision=None, folder=tmp_path, digests={}, weights={})
    described = from_source(**stated_licence(source.but(digests={"README.md": ""})))
    card = card_of(tmp_path, described)
    assert keys.items() <= card.data.to_dict().items()
    assert 'the licence "acme-1.0" (https://a.test/terms)' in unescape(card.text)
    chosen = card_of(tmp_path, described.but(license="mit"))
    assert (chosen.data.license, chosen.data.license_name) == ("mit", None)
    assert 'releases this version under the licence "mit"' in chosen.text


def test_an_overview_of_several_licences_claims_none():
    cards = {"a/README.md": manifest(), "b/README.md": from_source(license=None)}
    assert ModelCard(overview(cards).decode()).data.license is None


def test_a_failed_card_says_so(tmp_path):
    text = card_of(tmp_path, manifest(kl=2.8, passed=False)).text
    assert "Do not ship it.** parity: mean KL is 2.8" in text
    assert "It passed" not in text


def test_only_a_hub_id_is_a_base_model(tmp_path):
    local = from_source(name="my-fine-tune", revision=None, license=None)
    card = card_of(tmp_path, local)
    assert (card.data.base_model, card.data.license) == (None, None)
    assert "states no licence" in card.text
    adapter = local.but(source=local.source.but(base=from_source(license="gemma").source))
    card = card_of(tmp_path, adapter)
    assert (card.data.base_model, card.data.license) == ("acme/tiny", None)
    assert 'Its base, acme/tiny, states the licence "gemma"' in card.text
    assert (tmp_path / "Notice").exists()


@pytest.mark.parametrize(
    ("licence", "words"), [("gemma", "Gemma Terms of Use"), ("llama3.2", "Llama 3.2 Community")]
)
def test_a_required_notice_is_written_once(tmp_path, licence, words):
    card = card_of(tmp_path, from_source(license=licence))
    first = contents(tmp_path)
    assert words in first["Notice"].decode()
    assert ("Built with Llama" in card.text) == licence.startswith("llama")
    write_card(tmp_path, from_source(license=licence))
    assert contents(tmp_path) == first


def test_the_source_s_notice_is_added_to_and_its_own_file_is_untouched(tmp_path):
    (source := tmp_path / "source").write_text("Copyright Acme.\n")
    (folder := tmp_path / "artifact").mkdir()
    os.link(source, folder / "NOTICE")
    write_card(folder, from_source(license="gemma"))
    assert contents(folder).keys() == {"NOTICE", "README.md"}
    assert (folder / "NOTICE").read_text().startswith("Copyright Acme.\n\nGemma is provided")
    assert source.read_text() == "Copyright Acme.\n"


def test_other_licences_get_no_notice(tmp_path):
    write_card(tmp_path, manifest())
    assert contents(tmp_path).keys() == {"README.md"}


def test_text_stays_text(tmp_path):
    def described(text):
        checks = [
            Check(gate="runtime", name=text, status=status, detail=text)
            for status in ("passed", "not run")
        ]
        source = manifest().source.but(name=text, license=text, model_type=text)
        source = source.but(license_name=text, license_link=text)
        return manifest(source=source.but(base=source), checks=checks)

    def structure(card):
        tokens = markdown.parse(card.text)
        inline = [child.type for token in tokens for child in token.children or ()]
        return [token.type for token in tokens], [kind for kind in inline if kind != "text"]

    markdown = MarkdownIt("commonmark").enable("table")
    for render in (
        lambda text: card_of(tmp_path, described(text)),
        lambda text: ModelCard(overview({"a/README.md": described(text)}).decode()),
    ):
        card = render(HOSTILE)
        assert structure(card) == structure(render("plain"))
        assert "<img src=x> **b** [l](http://x.test) `c` | d" in unescape(
            markdown.render(card.text)
        )
        assert "\x1b" not in card.content
        assert (card.data.license, card.data.base_model) == ("other", None)
        assert (card.data.license_name, card.data.license_link) == (None, None)
