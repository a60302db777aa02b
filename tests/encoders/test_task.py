"""Users' rows for each kind, their scores beside the original's, and the ways to use a file."""

import json

import pytest
import torch

import edgeproof
from edgeproof.checks.probes import passage
from edgeproof.cli.chat import in_terminal
from edgeproof.config.rows import Columns, RowFile
from edgeproof.data.labelled_task import task_examples
from edgeproof.encoders.task import answer
from edgeproof.errors import InputError
from edgeproof.formats.loaded_encoder import Tagger, open_encoder
from edgeproof.records.encoding import Encoding
from tests.encoders import sources
from tests.encoders.test_gates import without_programs
from tests.jobs import lowered

pytestmark = pytest.mark.in_process

EMBEDDER = Encoding(kind="feature-extraction", limit=48, pooling=("mean",))
CLASSIFIER = Encoding(
    kind="text-classification", limit=48, labels=("Lost card", "fee", "other"), activation="softmax"
)
MULTIPLE = CLASSIFIER.but(activation="sigmoid")
TAGGER = Encoding(
    kind="token-classification", limit=48, labels=sources.LABELS, activation="softmax"
)
SENTENCES = [each.strip() for each in passage("filler").split(".") if len(each) > 30][:24]


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def first_of(tmp_path, encoding, row, **columns):
    others = [row | {next(iter(row)): f"other {at}"} for at in range(2 * (not encoding.labels))]
    return task_examples(
        RowFile(jsonl(tmp_path / "rows.jsonl", [row, *others]), Columns(**columns)), encoding
    )[0]


@pytest.mark.parametrize(
    ("encoding", "row", "expected"),
    [
        (CLASSIFIER, {"text": "a", "label": 1}, {"labels": ("fee",)}),
        (CLASSIFIER, {"Sentence": "a", "Intent": " lost_card"}, {"labels": ("Lost card",)}),
        (CLASSIFIER, {"premise": "a", "hypothesis": "b", "label": "FEE"}, {"text": ("a", "b")}),
        (
            CLASSIFIER,
            {
                "messages": [
                    {"role": "user", "content": "a"},
                    {"role": "assistant", "content": "fee"},
                ]
            },
            {"text": "a", "labels": ("fee",)},
        ),
        (MULTIPLE, {"text": "a", "labels": [0, 1, 1]}, {"labels": ("fee", "other")}),
        (MULTIPLE, {"text": "a", "labels": "fee, other"}, {"labels": ("fee", "other")}),
        (MULTIPLE, {"text": "a", "labels": []}, {"labels": ()}),
        (
            TAGGER,
            {"tokens": ["Ann", "ran"], "ner_tags": [1, 0]},
            {"text": "Ann ran", "labels": ("B-PER", "O")},
        ),
        (TAGGER, {"text": "Ann ran", "tags": "B-PER O"}, {"labels": ("B-PER", "O")}),
        (
            EMBEDDER,
            {"anchor": "a", "positive": "b", "negative": "c"},
            {"documents": ("b",), "negatives": ("c",)},
        ),
        (EMBEDDER, {"question": "a", "answer": "b"}, {"documents": ("b",), "labels": None}),
        (
            EMBEDDER,
            {"query": "a", "passage": "b", "label": 0},
            {"documents": (), "negatives": ("b",)},
        ),
        (EMBEDDER, {"text": "a", "category": "fee"}, {"labels": ("fee",), "documents": ()}),
    ],
)
def test_rows_as_data_sets_have_them(tmp_path, encoding, row, expected):
    example = first_of(tmp_path, encoding, row)
    assert {key: getattr(example, key) for key in expected} == expected


def test_a_spreadsheets_file_gives_the_clean_rows(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(
        "My rows\n\nPremise;Hypothesis;Label\na;b;1.0\n;;\n", "utf-8-sig", newline="\r\n"
    )
    (example,) = task_examples(RowFile(path), CLASSIFIER)
    assert (example.text, example.labels) == (("a", "b"), ("fee",))


@pytest.mark.parametrize(
    ("encoding", "row", "message"),
    [
        (CLASSIFIER, {"text": "a", "label": "rent"}, "line 1: the model has no label 'rent'"),
        (CLASSIFIER, {"text": "a", "label": 3}, "no label '3'"),
        (CLASSIFIER, {"text": "a", "label": [0, 1]}, "it has 2 labels"),
        (CLASSIFIER, {"text": " ", "label": 1}, "its text is empty"),
        (CLASSIFIER, {"body": "a", "label": 1}, "Name the text's column"),
        (CLASSIFIER, {"text": "a", "topic": "fee"}, "not read: topic"),
        (TAGGER, {"tokens": ["Ann", "ran"], "ner_tags": [1]}, "2 words and 1 tags"),
    ],
)
def test_a_bad_row_is_named(tmp_path, encoding, row, message):
    with pytest.raises(InputError, match=message):
        first_of(tmp_path, encoding, row)


def test_columns_can_be_named(tmp_path):
    row = {"body": "a", "title": "b", "topic": "fee"}
    example = first_of(tmp_path, CLASSIFIER, row, prompt=("title", "body"), answer="topic")
    assert (example.text, example.labels) == (("b", "a"), ("fee",))


class Overlap:
    """A model that scores by shared words, so that its right answers are known."""

    def __init__(self, kind):
        self.encoding = EMBEDDER.but(kind=kind)

    def outputs(self, texts, prompt_name=None):
        def vector(text):
            return (
                torch.tensor([float(word in text.split()) for word in ("cat", "dog", "cow", "hen")])
                + 0.01
            )

        return [
            vector(text) if isinstance(text, str) else (vector(text[0]) @ vector(text[1]))[None]
            for text in texts
        ]


@pytest.mark.parametrize("kind", ["feature-extraction", "text-ranking"])
@pytest.mark.parametrize(
    ("rows", "measure", "right"),
    [
        (
            [
                ("a cat", "document", "the cat"),
                ("a dog", "document", "the dog"),
                ("one cat", "document", "the cow"),
            ],
            "recall@1",
            [True, True, False],
        ),
        (
            [
                ("a cat", "label", "pet"),
                ("one cat", "label", "pet"),
                ("a hen", "label", "farm"),
                ("one hen", "label", "food"),
            ],
            "nearest neighbour",
            [True, True, False, False],
        ),
    ],
)
def test_a_search_is_scored_by_what_comes_first(tmp_path, kind, rows, measure, right):
    file = jsonl(
        tmp_path / "rows.jsonl", [{"query": text, column: value} for text, column, value in rows]
    )
    model = Overlap(kind)
    answers = answer(model, None, task_examples(RowFile(file), model.encoding))
    assert (answers.measure, [row.answer == row.expected for row in answers.rows]) == (
        measure,
        right,
    )


def test_the_task_gates_a_classifier_beside_its_original(encoder, tmp_path, workspace, monkeypatch):
    model = sources.tiny_encoder("bert", "classifier", initializer_range=0.5)
    source = sources.save(tmp_path / "source", "bert", "classifier", model)
    said = edgeproof.load(lowered(source, "onnx-fp32")).classify(SENTENCES)
    rows = [
        {"text": text, "label": each[0]["label"]}
        for text, each in zip(SENTENCES, said, strict=True)
    ]
    rows[0]["label"] = said[0][-1]["label"]
    task = jsonl(tmp_path / "rows.jsonl", rows)
    good = without_programs(source, "onnx-fp32", task=str(task))
    assert (good.status, good.task.scoring) == ("passed", "accuracy")
    assert (
        good.metrics["task_score"] == good.metrics["task_score_original"] == pytest.approx(23 / 24)
    )

    monkeypatch.setattr("edgeproof.encoders.forward.Program.pooling", ("lasttoken",))
    bad = without_programs(source, "onnx-q8", task=str(task))
    assert "drop in task score" in [check.name for check in bad.checks if check.status == "failed"]


def test_the_evaluation_text_is_judged_too(encoder, tmp_path):
    path = tmp_path / "mine.txt"
    path.write_text("\n".join(SENTENCES))
    manifest = without_programs(encoder(), "onnx-fp32", evaluation=str(path))
    assert manifest.status == "passed"
    assert "mean cosine on the evaluation text" in [check.name for check in manifest.checks]


def test_compare_takes_two_formats_of_one_kind(encoder, tmp_path):
    task = jsonl(
        tmp_path / "rows.jsonl", [{"query": each[:30], "document": each} for each in SENTENCES]
    )
    found = edgeproof.compare(
        lowered(encoder(), "onnx-fp32"), lowered(encoder(), "gguf-f16"), task=task
    )
    assert (found.rows, found.scoring, found.agreement) == (24, "recall@1", 1)
    with pytest.raises(InputError, match=r"is an embedding model, and .* is a reranker"):
        edgeproof.compare(
            lowered(encoder(), "onnx-fp32"), lowered(encoder("bert", "reranker"), "onnx-fp32")
        )


def test_what_load_refuses(encoder):
    folder = lowered(encoder(), "onnx-fp32")
    model = edgeproof.load(folder)
    assert (model.embed([]).shape, model.embed("").shape) == ((0, 64), (64,))
    with pytest.raises(InputError, match="no prompt called title"):
        model.embed("a", "title")
    with pytest.raises(InputError, match="not int"):
        model.embed([1])
    with pytest.raises(InputError, match="an embedding model, which cannot chat"):
        in_terminal(folder, None, "Hi", None, 8)


def test_a_taggers_tokens_are_joined_into_entities(encoder):
    model, reader = open_encoder(lowered(encoder("bert", "tagger"), "onnx-fp32"))
    text = "The old ferry, Tom"
    (tokens,) = reader.encode([text])
    by_start = {4: "B-PER", 8: "I-PER", 15: "B-LOC"}
    tags = [by_start.get(start, "O") for start, _ in tokens.offsets]
    probabilities = torch.eye(4)[[sources.LABELS.index(tag) for tag in tags]]
    found = Tagger(model, reader)._entities(text, probabilities)
    assert [(each["label"], each["text"]) for each in found] == [
        ("PER", "old ferry"),
        ("LOC", "Tom"),
    ]
