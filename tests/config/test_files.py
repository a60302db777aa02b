"""Pipeline, recipe and text files as users save them."""

from importlib.resources import files

import pytest

from edgeproof.config import document
from edgeproof.config.pipeline import Pipeline
from edgeproof.config.recipe import Recipe, built_in
from edgeproof.data.corpus import read_documents
from edgeproof.errors import InputError

CLEAN = "models: [me/a]\nrecipes: [xnnpack-8da4w]\ntargets: [out]\n"


def jobs(folder, text, **options):
    (folder / "pipeline.yaml").write_text(text, **options)
    return document.read(folder / "pipeline.yaml", Pipeline).jobs()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {"encoding": "utf-8-sig", "newline": "\r\n"}),
        (CLEAN, {"encoding": "utf-16"}),
        ("\n\n" + CLEAN.replace("\n", "  \n\n"), {}),
        (CLEAN.replace("xnnpack-8da4w", "XNNPACK-8DA4W"), {}),
        (CLEAN.replace("[", "").replace("]", ""), {}),
        (CLEAN + "gates:\ncontext:\n", {}),
    ],
)
def test_reads_as_the_clean_file_does(tmp_path, text, options):
    assert jobs(tmp_path, text, **options) == jobs(tmp_path, CLEAN)


def test_overrides_and_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for folder in ("tuned", "recipes"):
        (tmp_path / folder).mkdir()
    (tmp_path / "recipes/Small.yaml").write_text("base: awq\nmax_kl: 0.1\ncalibration: rows.txt\n")
    first, second = jobs(
        tmp_path,
        "context: 512\ngates: {min_top1: 0.9}\ntargets: ~/out\nmodels:\n- me/a@v1\n"
        "- {model: tuned, recipes: recipes/Small.yaml, context: 256,\n"
        "   targets: [], gates: {min_top1: 0.8}}\n",
    )
    assert (first.name, first.recipe.name, first.context) == ("a", "xnnpack-8da8w", 512)
    assert (first.gates.max_kl, first.gates.min_top1) == (0.05, 0.9)
    assert first.targets[0].to == str(tmp_path / "home/out")
    assert (second.model, second.context, second.targets) == (str(tmp_path / "tuned"), 256, ())
    assert (second.gates.max_kl, second.gates.min_top1) == (0.1, 0.8)
    assert (second.recipe.name, second.recipe.calibration) == (
        "small",
        tmp_path / "recipes/rows.txt",
    )


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(30)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "contxt: 512\n", r"line 4: contxt: unknown key. Did you mean context\?"),
        (
            CLEAN + "gates:\n  min_top1: 0.9\n  max_k: 1\n",
            r"line 6: gates.max_k: .*Did you mean max_kl",
        ),
        (CLEAN + "models: [me/b]\n", 'line 4: found duplicate key "models"'),
        (
            "models: me/a\nrecipes:\n- pt2\n- xnpack-8da4w\n",
            r"line 4: recipes\[1\]: .*Did you mean xnnpack-8da4w",
        ),
        (
            "models: me/a\nrecipes: {base: awq, group_size: 48}\n",
            "line 2: .*group_size: .*multiple of 32",
        ),
        ("models: me/a\nrecipes: {base: pt2, max_kl: 1}\n", "are for 4-bit recipes"),
        (CLEAN + "context: 64\n", "line 4: context: .*128"),
        (CLEAN + "gates: {max_kl: .nan}\n", "gates.max_kl"),
        ("models: me/a\ntargets: 'out/{modle}'\n", "only {model} and {recipe}"),
        ("models: me/a\ntargets: gs://bucket\n", "gs:// is not a target"),
        ("models: [me/a\n", "not valid YAML"),
        ("models: !!python/object/apply:os.getcwd []\n", "line 1: .*tag"),
        ("", "is empty"),
        ("recipes: pt2\n", "models: Field required"),
        ("#" * 300_000, "larger than the limit"),
        ("models: " + "[" * 5000, "nested deeper"),
        (BOMB, "aliases expanded"),
        ("models: &a [*a]\n", "aliases expanded"),
        (
            f"models: {[f'me/m{n}' for n in range(251)]}\nrecipes: [pt2, awq]\n",
            "502 jobs are over the limit",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_refused_with_the_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        jobs(tmp_path, text)


def test_a_recipe_file_that_names_itself(tmp_path):
    (tmp_path / "loop.yaml").write_text("base: loop.yaml\n")
    with pytest.raises(InputError, match=r"no recipe is called loop\.yaml"):
        jobs(tmp_path, "models: me/a\nrecipes: loop.yaml\n")


def test_every_shipped_file_is_valid():
    assert [Recipe.model_validate(name).name for name in built_in()] == list(built_in())
    examples = [
        path for path in files("edgeproof.configs").iterdir() if path.name.endswith(".yaml")
    ]
    assert len(examples) == 4
    assert all(document.read(path, Pipeline).jobs() for path in examples)


def test_jsonl_as_users_save_it(tmp_path):
    lines = '\n{"Text": "a\u2028b"}\n\n{"messages": [{"role": "User", "content": "c"}]}\n \n'
    (path := tmp_path / "ROWS.JSONL").write_text(lines, encoding="utf-8-sig", newline="\r\n")
    assert read_documents(path) == ["a\u2028b", [{"role": "user", "content": "c"}]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"text": "a"}\n{"txt": "b"}', "line 2: each line must be"),
        (b'{"text": "a"', "line 1: not JSON"),
        (b'{"messages": [{"role": "user"}]}', "a role and a content"),
        ('{"text": "a"}'.encode("utf-16"), "not UTF-8"),
        (b"\n", "holds no text"),
    ],
)
def test_bad_text_is_refused(tmp_path, data, message):
    (tmp_path / "rows.jsonl").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_documents(tmp_path / "rows.jsonl")
