"""Every gate passes good artifacts, and rejects a really faulty one."""

import shutil

import pytest
import torch

import edgeproof
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.generation import check_generation
from edgeproof.checks.long_context import check_long_context
from edgeproof.checks.original import STEP, TransformersRunner, final_states, logits_of
from edgeproof.checks.parity import check_parity
from edgeproof.checks.probes import passage
from edgeproof.checks.reference import Reference, write_reference
from edgeproof.checks.turns import check_turns
from edgeproof.checks.verdict import judge
from edgeproof.config.gates import BUDGETS
from edgeproof.formats.executorch.checking.runtime import check_answer, check_stock_runner
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.executorch.running.stock_runner import Reply
from edgeproof.formats.executorch.writing.cache import Cache
from edgeproof.formats.executorch.writing.lower import write_pte
from edgeproof.formats.executorch.writing.ring import Ring
from edgeproof.formats.interface import Subject
from edgeproof.graph.nodes import Attention
from edgeproof.graph.trace import trace
from edgeproof.quantize.store import Weights
from edgeproof.records.evidence import Measurement
from tests.jobs import build, random_tokens
from tests.models import END_OF_TURN, EOS, FAMILIES, WINDOW, save, tiny_model

pytestmark = pytest.mark.in_process
STOPS = [EOS, END_OF_TURN]


def bare(folder, model, change=lambda graph: graph, stops=STOPS, context=128, ring_cache=False):
    model.requires_grad_(False)
    graph, weights = change(trace("tiny", model, context)), Weights(model.get_parameter, folder)
    write_pte(folder / "model.pte", graph, weights, context, 128, 2, stops, ring_cache)
    return folder / "model.pte"


def with_attention(**changes):
    def change(graph):
        nodes = [
            n.but(**changes) if isinstance(n, Attention) and n.window else n for n in graph.nodes
        ]
        return type(graph)(nodes=nodes, rotations=graph.rotations)

    return change


def failures(evidence, budget="4bit"):
    checks = [judge(each, BUDGETS[budget]) for each in evidence.measurements]
    return {check.name: check for check in checks if check.status == "failed"}


def good_artifacts():
    for seed, family in enumerate(FAMILIES):
        marks = [pytest.mark.in_children] if family in ("gemma3", "qwen3_5") else []
        recipe = "xnnpack-fp32" if family == "gemma4" else "xnnpack-8da8w"  # See the next test.
        yield pytest.param(seed, family, recipe, marks=marks)


@pytest.mark.parametrize(("seed", "family", "recipe"), list(good_artifacts()))
def test_good_artifacts_pass(tmp_path, seed, family, recipe):
    source = save(tiny_model(family, seed), tmp_path / "tiny")
    manifest = build(source, recipe, context=128 + 37 * (seed % 8)).manifest
    assert manifest.status == "passed", manifest.reason
    assert manifest.kl_by_position[-1][0] == manifest.context - 1
    statuses = {check.name: check.status for check in manifest.checks}
    windowed = "sliding_window" in FAMILIES[family][1]
    assert statuses["KL after the window"] == ("passed" if windowed else "not applicable")


def rounded_to_8_bits(model):
    """In stock transformers: each row of a matrix, and each token of its input."""

    def rounded(values):
        step = values.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
        return (values / step).round() * step

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]),))
    return model


def test_gemma_4_loses_to_8_bits_what_plain_rounding_loses(tiny, reference):
    """It does not scale its scores, so random weights give it ten times the others' KL.

    Its best two logits are close too, which puts any 8-bit copy's top-1 at about 0.86.
    """
    manifest = build(tiny("gemma4"), "xnnpack-8da8w").manifest
    plain = TransformersRunner(rounded_to_8_bits(tiny_model("gemma4")), 128, STOPS)
    original = reference(tiny_model("gemma4"), context=128)
    expected = check_parity(plain, original, Tokenizer(tiny())).metrics
    assert manifest.metrics["kl"] == pytest.approx(expected["kl"], rel=0.3)
    assert manifest.metrics["top1"] == pytest.approx(expected["top1"], abs=0.05)
    failed = [check.key for check in manifest.checks if check.status == "failed"]
    assert failed == (["min_top1"] if manifest.metrics["top1"] < 0.88 else [])


def test_a_bare_file_is_checked_over_the_context_that_it_declares(tiny, tmp_path):
    result = edgeproof.verify(bare(tmp_path, tiny_model(), context=300), tiny(), budget="fp32")
    assert (result.status, result.reason, result.metrics["top1"]) == ("passed", None, 1)


def test_window_ignored(tmp_path):
    source = save(tiny_model("mistral", sliding_window=64), tmp_path / "source")
    faulty = bare(tmp_path, tiny_model("mistral"), with_attention(window=None), context=256)
    result = edgeproof.verify(faulty, source)
    assert result.status == "failed"
    assert result.metrics["kl_before_window"] < 1e-5 < 0.2 < result.metrics["kl_after_window"]
    assert 64 <= result.metrics["first_bad_position"] < 96
    assert result.reason.endswith("which fails long-context and generation too")
    assert "against a limit of 0.2 (gates.max_kl), from position" in result.reason


def test_wrong_rope_base_on_local_layers(tiny, tmp_path):
    rope = {
        kind: {"rope_type": "default", "rope_theta": 1e6}
        for kind in ("full_attention", "sliding_attention")
    }
    result = edgeproof.verify(
        bare(tmp_path, tiny_model(rope_parameters=rope)), tiny(), budget="fp32"
    )
    assert result.reason.startswith("parity: mean KL")
    assert result.metrics["first_bad_position"] == 1


@pytest.mark.parametrize("cap", ["attn_logit_softcapping", "final_logit_softcapping"])
def test_soft_cap_dropped(tiny, tmp_path, cap):
    result = edgeproof.verify(
        bare(tmp_path, tiny_model("gemma2", **{cap: None})), tiny("gemma2"), budget="fp32"
    )
    assert result.reason.startswith("parity: mean KL")


def test_stop_token_missing(tiny, tmp_path):
    result = edgeproof.verify(bare(tmp_path, tiny_model(), stops=[EOS]), tiny())
    assert result.reason == "generation: stop tokens: it does not stop at token 4 (<end_of_turn>)"


def test_nan_logits(tiny, tmp_path):
    model = tiny_model()

    def poison(graph):
        model.model.norm.weight[0] = torch.nan
        return graph

    result = edgeproof.verify(bare(tmp_path, model, poison), tiny())
    assert result.reason.startswith("parity: mean KL is not a number")
    assert (result.metrics["kl"], result.metrics["first_bad_position"]) == (None, 0)


@pytest.mark.in_children
@pytest.mark.parametrize("kept", [0.001, 0.6])
def test_truncated_file(tiny, tmp_path, kept):
    file = bare(tmp_path, tiny_model())
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    result = edgeproof.verify(file, tiny())
    assert result.status == "failed"
    assert "ExecuTorch" in result.reason


def test_a_folder_changed_after_its_checks(tiny, tmp_path):
    folder = shutil.copytree(build(tiny()).folder, tmp_path / "copy")
    assert edgeproof.verify(folder, tiny()).status == "passed"
    (folder / "README.md").write_text("Better than ever")
    assert edgeproof.verify(folder, tiny()).status == "passed"
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 4], "top_k": 3}')
    assert "generation_config.json changed after" in edgeproof.verify(folder, tiny()).reason


@pytest.fixture
def reference(tiny, tmp_path):
    def make(model, window=WINDOW, context=256):
        with torch.no_grad():
            write_reference(model, Tokenizer(tiny()), context, window, tmp_path)
        return Reference(tmp_path, model)

    return make


def test_ring_too_small_for_a_chunk(reference, tmp_path, monkeypatch):
    """A ring of one window that is written before it is read is right only token by token."""
    read_then_write = Cache.__init__

    def write_then_read(cache, ring, new, bits):
        read_then_write(cache, ring, new, bits)
        if ring.wraps:
            with ring.m.when(ring.masked):
                held = ring.held_part(cache.parts[0])
                ring.m.call("cat.out", [held, new], 1, out=cache.joined[0])

    monkeypatch.setattr(Cache, "__init__", write_then_read)
    model = tiny_model("mistral")
    runner = PteRunner(bare(tmp_path, model, context=256), 256)
    failed = failures(check_long_context(runner, reference(model)), "8bit")
    assert failed["KL in chunks that straddle a cache wrap"].first_bad_position >= WINDOW


def test_a_runtime_that_rejects_long_prompts(reference, tmp_path):
    model = tiny_model()
    runner = PteRunner(bare(tmp_path, model, context=256), 256)
    (shorter := tmp_path / "shorter").mkdir()
    runner.forward = PteRunner(
        bare(shorter, tiny_model("mistral"), context=100, ring_cache=True), 100
    ).forward
    failed = failures(check_long_context(runner, reference(model)))
    assert (
        "ExecuTorch rejected 129 tokens at position 0" in failed["KL after one long prompt"].detail
    )


def test_the_stock_runner_is_given_more_than_the_shipped_text_of_a_long_context(tiny, tmp_path):
    model, tokenizer = tiny_model("mistral"), Tokenizer(tiny())
    shipped = len(tokenizer.plain(passage("filler")))
    file = bare(tmp_path, model, context=shipped + 100)
    failed = failures(check_stock_runner(Subject(file, 2 * shipped, tokenizer, model, tmp_path)))
    assert list(failed) == ["TextLLMRunner takes a long prompt"]


@pytest.mark.parametrize("family", ["gemma4", "gpt2", "mamba", "opt"])
def test_the_reference_holds_the_originals_logits_past_one_step(family):
    model, tokens = tiny_model(family), random_tokens(STEP + 20)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0]
    actual = logits_of(model, final_states(model, tokens))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_state_leaking_between_conversations(reference, tiny):
    class Leaky(TransformersRunner):
        def reset(self):
            if not hasattr(self, "cache"):
                super().reset()

    model = tiny_model()
    evidence = check_generation(
        lambda: Leaky(model, 256, STOPS), reference(model), Tokenizer(tiny())
    )
    assert "largest logit change from a fresh to a later conversation" in failures(evidence)


def test_each_mean_kl_fails_on_a_file_that_is_wrong_everywhere(reference, tiny):
    original, wrong = reference(tiny_model()), TransformersRunner(tiny_model(seed=1), 256, STOPS)
    evidence = check_parity(wrong, original, Tokenizer(tiny())) + check_long_context(
        wrong, original
    )
    evidence += check_generation(lambda: wrong, original, Tokenizer(tiny()))
    means = {each.name for each in evidence.measurements if each.limit == "max_kl"}
    assert len(means) == 9
    assert means <= set(failures(evidence))


def test_overconfidence_fails_on_perplexity(reference, tiny):
    class Overconfident(TransformersRunner):
        def feed(self, tokens, keep=1):
            return 1.4 * super().feed(tokens, keep)

    model = tiny_model()
    evidence = check_parity(Overconfident(model, 256, STOPS), reference(model), Tokenizer(tiny()))
    assert list(failures(evidence)) == ["mean KL", "perplexity ratio"]


def test_drift_with_position_fails_even_within_the_budget(reference):
    class Drifting(TransformersRunner):
        def feed(self, tokens, keep=1):
            logits = super().feed(tokens, keep)
            return logits * (1.3 if self.cache.get_seq_length() > 150 else 1.02)

    model = tiny_model()
    failed = failures(check_long_context(Drifting(model, 256, STOPS), reference(model)))
    assert list(failed) == ["KL of a passage placed late, over its KL placed early"]


class Scaled(TransformersRunner):
    """Multiplies the odds of the next token of each lesson, where that has been taught."""

    def __init__(self, model, probes, factor):
        super().__init__(model, probes.context, STOPS)
        self.factors = {
            tuple(text): (answer, factor(case))
            for case, (text, answer) in enumerate(lessons(probes))
        }

    def reset(self):
        super().reset()
        self.fed = ()

    def feed(self, tokens, keep=1):
        logits, self.fed = super().feed(tokens, keep).log_softmax(-1), (*self.fed, *tokens)
        if self.fed in self.factors:
            answer, factor = self.factors[self.fed]
            wanted = logits[-1, answer].exp() * factor
            logits[-1, answer] = -torch.inf
            logits[-1] = logits[-1].log_softmax(-1) + (1 - wanted).log()
            logits[-1, answer] = wanted.log()
        return logits


def lessons(probes):
    recalled = [(probes.long[: at + 1], probes.long[at + 1]) for at in probes.recalls]
    return recalled + [(turn, END_OF_TURN) for turn in probes.finished_turns]


@pytest.fixture(scope="module")
def taught(tiny, tmp_path_factory):
    """A model that recalls the facts and ends its turns."""
    model, folder = tiny_model("llama"), tmp_path_factory.mktemp("taught")
    with torch.no_grad():
        write_reference(model, Tokenizer(tiny()), 1024, None, folder)
        texts, answers = zip(*lessons(Reference(folder, model).probes), strict=True)
        states = torch.stack([final_states(model, text)[-1] for text in texts])
    optimizer = torch.optim.Adam(model.lm_head.parameters(), lr=0.02)
    for _ in range(150):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model.lm_head(states), torch.tensor(answers)).backward()
        optimizer.step()
    return Reference(folder, model)


@pytest.mark.parametrize(
    ("factor", "passes"),
    [
        (lambda case: 1, True),
        (lambda case: 0.2 if case % 4 == 0 else 0.95, True),
        (lambda case: 0.4, False),
        (lambda case: 1 if case % 4 == 0 else 0.01, False),
    ],
    ids=["exact", "unlucky in a few", "weak in all", "lost in most"],
)
def test_stopping_and_recall_are_judged_over_many_cases(taught, tiny, factor, passes):
    runner = Scaled(taught.model, taught.probes, factor)
    evidence = check_long_context(runner, taught)
    evidence += check_generation(lambda: runner, taught, Tokenizer(tiny()))
    checks = [judge(each, BUDGETS["4bit"]) for each in evidence.measurements]
    found = {c.key: c.status for c in checks if c.key in ("min_recall_ratio", "min_stop_ratio")}
    assert found == dict.fromkeys(
        ("min_recall_ratio", "min_stop_ratio"), "passed" if passes else "failed"
    )


def test_a_file_that_stops_before_it_answers(reference, tiny):
    class Silent(TransformersRunner):
        def feed(self, tokens, keep=1):
            logits = super().feed(tokens, keep).clone()
            logits[-1, EOS] += 100 * (list(tokens) in prompts)
            return logits

    model = tiny_model()
    original = reference(model)
    prompts = [answer.prompt for answer in original.probes.answers]
    evidence = check_parity(Silent(model, 256, STOPS), original, Tokenizer(tiny()))
    assert list(failures(evidence)) == ["it answers where the original does"]


def test_a_ring_that_answers_after_going_back(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Ring, "_refuse_lost_keys", lambda self: None)
    file = bare(tmp_path, tiny_model(), ring_cache=True)
    assert (
        "its ring refuses to go back once it has wrapped: it answered"
        in edgeproof.verify(file, tiny()).reason
    )


@pytest.mark.parametrize(("window", "context"), [(WINDOW, 128), (100, 128), (100, 256)])
def test_a_ring_that_does_not_say_so(reference, tmp_path, monkeypatch, window, context):
    monkeypatch.setattr(Ring, "_refuse_lost_keys", lambda self: None)
    model = tiny_model(sliding_window=window)
    probes = reference(model, window, context).probes
    for ring_cache, status in ((False, "passed"), (True, "failed")):
        (folder := tmp_path / status).mkdir()
        runner = PteRunner(bare(folder, model, context=context, ring_cache=ring_cache), context)
        runner.ring = None
        assert judge(check_turns(runner, probes), BUDGETS["4bit"]).status == status


def test_a_ring_cache_passes_and_a_changed_limit_is_recorded(tiny):
    recipe = {"base": "xnnpack-fp32", "ring_cache": True}
    manifest = build(tiny(), recipe, gates={"min_top1": 0.9, "max_kl": 1e-5}).manifest
    assert (manifest.reason, manifest.changed_limits) == (None, {"min_top1": 0.99})
    assert manifest.runtime == {"executorch": "1.4.0"}
    example, model = manifest.example, tiny_model()
    assert example.ids == Tokenizer(tiny()).encode(example.prompt)
    logits = model(torch.tensor([example.ids + example.answer_ids[:-1]])).logits[0]
    assert logits[len(example.ids) - 1 :].argmax(-1).tolist() == example.answer_ids


@pytest.mark.parametrize(
    ("checked", "text", "count", "status"),
    [
        ("The sea", "The sea", 0, "passed"),
        ("The sea", "", 0, "failed"),
        ("The sea", "The sea and more", 0, "failed"),
        ("The sea", "The sea", -1, "failed"),
        ("  ", "", -1, "failed"),
    ],
)
def test_the_stock_runner_must_write_the_checked_answer(tiny, checked, text, count, status):
    tokenizer = Tokenizer(tiny())
    tokens = tokenizer.encode(checked)
    reply = Reply(text=text, new_tokens=len(tokens) + count)
    assert check_answer(reply, tokens, tokenizer).status == status


def test_filler_beyond_the_shipped_text_does_not_repeat(reference):
    probes = reference(tiny_model(max_position_embeddings=8192), context=7000).probes
    before_the_facts_again = probes.late_start + len(probes.early)
    runs = [tuple(probes.long[at : at + 32]) for at in range(before_the_facts_again - 32)]
    assert len(probes.long) == 7000
    assert len(set(runs)) == len(runs)


@pytest.mark.parametrize(
    "limit", ["max_kl", "min_top1", "max_perplexity_ratio", "identical_greedy", "max_late_ratio"]
)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_no_limit_passes_a_figure_that_is_not_finite(limit, value):
    measurement = Measurement(gate="parity", name="x", value=value, baseline=1, limit=limit)
    assert judge(measurement, BUDGETS["fp32"]).status == "failed"


@pytest.mark.parametrize(
    ("gates", "reason"),
    [
        ({"min_top1": 1}, "parity: top-1 agreement"),
        ({"identical_greedy": True}, "parity: greedy answers that differ"),
    ],
)
def test_each_parity_limit_can_fail(tiny, gates, reason):
    manifest = build(
        tiny("llama"), {"base": "xnnpack-8da4w", "calibration_tokens": 1024}, gates=gates
    ).manifest
    assert manifest.reason.startswith(reason)
