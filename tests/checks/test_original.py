"""The probes go where the original is good, and a broken original is named."""

import json
import math
from importlib.resources import files

import pytest
import torch
import transformers
from tokenizers import Tokenizer as Backend

from edgeproof.checkpoint.lead import REQUEST, TEXT_TOKENS, choose_lead
from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.checks.evaluation import check_evaluation
from edgeproof.checks.generation import SCORED, check_generation
from edgeproof.checks.long_context import check_long_context
from edgeproof.checks.original import TransformersRunner
from edgeproof.checks.parity import check_parity
from edgeproof.checks.probes import SHORT_EXCHANGES, passage
from edgeproof.checks.reference import PASSAGE_TOKENS, Reference, write_reference
from edgeproof.checks.soundness import loss_warnings, stop_warnings
from edgeproof.checks.trimming import Side, predictions
from edgeproof.config.rows import RowFile
from edgeproof.quantize.calibration import LENGTH, calibration_rows
from tests.checks.test_gates import failures
from tests.jobs import build
from tests.models import BOS, END_OF_TURN, TEMPLATE, VOCABULARY, save_tokenizer, tiny_model

CONTEXT = 256
TEMPLATES = files("edgeproof_llama") / "models/templates"
GEMMA_4 = (TEMPLATES / "google-gemma-4-31B-it.jinja").read_text(encoding="utf-8")
MARKS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>"]
TEXT = (files("edgeproof.checkpoint") / "lead.txt").read_text(encoding="utf-8")
IGNORED = -100


def unframed_tokenizer(folder, template):
    """It has a BOS token, and adds none."""
    save_tokenizer(folder, template, bos=None)
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(MARKS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    ).save_pretrained(folder)
    return Tokenizer(folder)


def taught(lessons, steps):
    """Each lesson is tokens, and what follows each. It learns those by heart."""
    model = tiny_model("llama", vocab_size=VOCABULARY + len(MARKS), initializer_range=0.05)
    tokens, targets = (
        torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, padding)
        for rows, padding in zip(zip(*lessons, strict=True), (0, IGNORED), strict=True)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens).logits.mT, targets).backward()
        optimizer.step()
    return model.requires_grad_(False)


def lesson(prompt, answer):
    return prompt + answer[:-1], [IGNORED] * (len(prompt) - 1) + answer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return unframed_tokenizer(tmp_path_factory.mktemp("gemma") / "in-turn", GEMMA_4)


@pytest.fixture(scope="module")
def turn(tokenizer):
    return tokenizer.chat([user(REQUEST)])


@pytest.fixture(scope="module")
def model(tokenizer, turn):
    """As Gemma 4: it knows a text inside its turn, and anywhere else predicts noise."""
    text = tokenizer.encode(TEXT)[:TEXT_TOKENS]
    question, answer = SHORT_EXCHANGES[0]
    noise = ([BOS, *text], [7] * (len(text) + 1))
    stopping = lesson(tokenizer.chat([user(question)]), tokenizer.encode(f"{answer}<turn|>"))
    trained = taught([lesson(turn, text), noise, stopping], steps=120)
    trained.save_pretrained(tokenizer.path.parent)
    return trained


@pytest.fixture(scope="module")
def reference(model, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    write_reference(model, tokenizer, CONTEXT, None, folder)
    return Reference(folder, model)


@pytest.mark.parametrize(
    ("template", "prefix"),
    [
        (GEMMA_4, [BOS]),
        (TEMPLATE.replace("{{ bos_token }}", "<bos>"), [BOS]),
        (TEMPLATE.replace("{{ bos_token }}", ""), []),
        (TEMPLATE.replace("{{ bos_token }}", "").replace("<start_of_turn>", "<bos>"), []),
    ],
    ids=["Gemma 4", "spelt out", "unused", "it opens each turn, as in SmolLM2"],
)
def test_bos_is_taken_from_the_template(tmp_path, template, prefix):
    tokenizer = unframed_tokenizer(tmp_path, template)
    apps = transformers.AutoTokenizer.from_pretrained(tmp_path)("Rain").input_ids
    assert tokenizer.opening("Rain") == prefix + apps
    assert tokenizer.plain("Rain") == apps


def test_a_model_that_is_good_only_in_its_turn_is_led_into_it(model, tokenizer):
    lead = choose_lead(model, tokenizer)
    assert tokenizer.decode(lead.tokens, special=True) == (
        f"<bos><|turn>user\n{REQUEST}<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    )
    assert lead.loss < 0.5 < 5 < lead.raw_loss


def test_a_model_that_knows_raw_text_reads_it_raw_and_gets_no_warning(tokenizer):
    general = taught([lesson([BOS], tokenizer.encode(TEXT)[:TEXT_TOKENS])], steps=50)
    lead = choose_lead(general, tokenizer)
    assert (lead.tokens, loss_warnings(lead, VOCABULARY)) == ([BOS], [])


def test_a_model_that_is_good_nowhere_is_called_absurd(tiny):
    lead = choose_lead(tiny_model(), Tokenizer(tiny()))
    (warning,) = loss_warnings(lead, VOCABULARY)
    assert lead.tokens == [BOS]
    assert f"perplexity on plain English is {math.exp(lead.loss):,.0f}, " in warning


def test_every_probe_is_inside_the_turn_at_its_full_length(reference, tokenizer, turn):
    probes = reference.probes
    for name in ("prose", "essay", "code"):
        text = tokenizer.encode(passage(name))[: PASSAGE_TOKENS - 1]
        assert probes.passages[name] == turn + text
    for tokens in (probes.passages["languages"], probes.long, probes.early):
        assert tokens[: len(turn)] == turn
    asked = probes.passages["chat"][: probes.starts["chat"] + 1]
    assert asked == tokenizer.chat([user(passage("chat").splitlines()[0])])
    late = probes.long[probes.late_start :][len(turn) : len(probes.early)]
    assert late == probes.early[len(turn) :]
    assert len(probes.long) == CONTEXT
    assert probes.recalls


def test_sampled_filler_stays_in_the_turn(model, tokenizer, turn, tmp_path, monkeypatch):
    short = {"filler": "Bread needs four things. Salt is one"}
    monkeypatch.setattr("edgeproof.checks.probes.passage", lambda n: short.get(n) or passage(n))
    write_reference(model, tokenizer, 1024, None, tmp_path)
    text = tokenizer.decode(Reference(tmp_path, model).probes.long[len(turn) :], special=True)
    assert text.count("Bread needs four") > 1
    assert REQUEST not in text


class Wrong(TransformersRunner):
    """Its logits are negated at these positions."""

    def __init__(self, model, positions):
        super().__init__(model, CONTEXT, [])
        self.positions = positions

    def feed(self, tokens, keep=1):
        logits = super().feed(tokens, keep).clone()
        end = self.cache.get_seq_length()
        logits[[position in self.positions for position in range(end - keep, end)]] *= -1
        return logits


def test_the_lead_neither_dilutes_a_fault_nor_counts_as_one(reference, tokenizer, turn, tmp_path):
    (text := tmp_path / "own.txt").write_text(passage("prose"))

    def means(positions):
        runner = Wrong(reference.model, positions)
        evidence = check_parity(runner, reference, tokenizer)
        evidence += check_long_context(runner, reference)
        evidence += check_evaluation(runner, reference.model, tokenizer, RowFile(text), None)
        series = [kl for each in evidence.measurements for _, kl in each.kl]
        return series, evidence.metrics["kl_evaluation"]

    series, evaluation = means(range(len(turn) - 1))
    assert max(*series, evaluation) < 1e-4
    series, evaluation = means(range(len(turn) - 1, CONTEXT))
    assert min(*series, evaluation) > 0.1


def test_calibration_is_inside_the_turn(model, tokenizer, turn, tmp_path):
    seeds = json.loads((files("edgeproof.quantize") / "seeds.json").read_text(encoding="utf-8"))
    rows = calibration_rows(model, tokenizer, None, 92 * LENGTH, seed=0).tolist()
    led = [row for row in rows if row[: len(turn)] == turn]
    assert len(led) == 92 - len(seeds["chat"])
    assert {row[0] for row in rows} == {BOS}
    assert not {token for row in led for token in row[len(turn) :]} & set(tokenizer.stop_ids)

    (path := tmp_path / "own.txt").write_text(passage("filler"))
    rows = calibration_rows(model, tokenizer, RowFile(path), 1024, seed=0)
    assert rows[:, : len(turn)].tolist() == [turn] * 8


def test_tokens_to_keep_are_judged_inside_the_turn_and_a_chat_opens_its_own(model, tokenizer, turn):
    chat = tokenizer.render([user("Why?"), assistant("Because.")], answer=False)
    for text, fed, start in (
        ("Rain falls.", turn + tokenizer.encode("Rain falls."), len(turn) - 1),
        (chat, tokenizer.encode(chat), 0),
    ):
        (logits,) = predictions(Side(model, tokenizer), [text], 1000)
        torch.testing.assert_close(logits, model(torch.tensor([fed])).logits[0, start:])


@pytest.mark.in_process
def test_the_card_says_that_it_needs_its_turn(model, tokenizer):
    outcome = build(tokenizer.path.parent)
    assert outcome.status == "passed", outcome.manifest.reason
    (warning,) = outcome.manifest.warnings
    assert warning.startswith("The original models text only inside its own turn")
    assert warning in (outcome.folder / "README.md").read_text()


def test_an_untrained_end_of_turn_is_named(tiny):
    model = tiny_model("llama")
    (warning,) = stop_warnings(model, Tokenizer(tiny()), CONTEXT)
    assert "none of 24 short answers with a stop token (<eos>, <end_of_turn>)" in warning


def test_a_turn_that_ends_in_text_needs_no_stop_token(tmp_path):
    save_tokenizer(tmp_path, TEMPLATE.replace("<end_of_turn>", "<|done|>"))
    assert stop_warnings(tiny_model("llama"), Tokenizer(tmp_path), CONTEXT) == []


def test_a_model_that_stops_only_after_closing_its_thought_gets_no_warning(tmp_path):
    template = (TEMPLATES / "Qwen3.5-4B.jinja").read_text(encoding="utf-8")
    save_tokenizer(tmp_path, template.replace("<|im_end|>", "<end_of_turn>"))
    tokenizer = Tokenizer(tmp_path)
    question, answer = SHORT_EXCHANGES[0]
    prompt = tokenizer.render([user(question)])
    assert prompt.endswith("<think>\n")
    thinking = lesson(tokenizer.encode(prompt + answer), [7])
    closed = lesson(tokenizer.encode(f"{prompt}\n</think>\n\n{answer}"), [END_OF_TURN])
    others = [lesson(tokenizer.encode(prompt + other), [7]) for _, other in SHORT_EXCHANGES[1:4]]
    assert stop_warnings(taught([thinking, closed, *others], 30), tokenizer, CONTEXT) == []


def test_a_long_default_system_prompt_leaves_room_for_a_long_answer(tmp_path):
    rules = "Be brief and kind, and say so when you do not know. " * 14
    save_tokenizer(tmp_path, TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }}" + rules))
    model, tokenizer = tiny_model("llama").requires_grad_(False), Tokenizer(tmp_path)
    write_reference(model, tokenizer, 1024, None, tmp_path)
    reference = Reference(tmp_path, model)
    runner = TransformersRunner(model, 1024, tokenizer.stop_ids)
    evidence = check_generation(lambda: runner, reference, tokenizer)
    assert not failures(evidence, "fp32")
    asked = len(reference.probes.long_prompt)
    assert asked > 384
    assert evidence.measurements[0].kl[-1][0] == asked + 2 * SCORED - 1
    assert set(calibration_rows(model, tokenizer, None, 92 * LENGTH, 0)[:, 0].tolist()) == {BOS}
