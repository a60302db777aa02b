"""`chat_template_kwargs`, from what users type to the template that is shipped."""

from importlib.resources import files

import pytest
from transformers import AutoTokenizer

from edgeproof.checkpoint.sidecars import write_tokenizer
from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.config import document
from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import InputError
from tests.jobs import planned
from tests.models import save, tiny_model

CHAT = [user("Name a river.")]
NO_THOUGHTS = "<think>\n\n</think>\n\n"


def read(folder, text):
    path = folder / "pipeline.yaml"
    path.write_text(text, encoding="utf-8")
    return [job.chat_template_kwargs for job in document.read(path, Pipeline).jobs()]


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    template = files("edgeproof_llama") / "models/templates/Qwen-Qwen3-0.6B.jinja"
    folder = tmp_path_factory.mktemp("qwen3")
    return save(tiny_model("qwen3"), folder, template.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "typed",
    [
        "{enable_thinking: false}",
        "{enable_thinking: False}",
        "{enable_thinking: 'False'}",
        "{enable_thinking: &off false}",
        """'{"enable_thinking": false}'""",
    ],
)
def test_false_is_false_however_it_is_typed(tmp_path, typed):
    (kwargs,) = read(tmp_path, f"models: a/b\nchat_template_kwargs: {typed}\n")
    assert kwargs.keys() == {"enable_thinking"}
    assert kwargs["enable_thinking"] is False


def test_a_models_own_replace_the_pipelines(tmp_path):
    own = "{model: a/c, chat_template_kwargs: {budget: 8}}, {model: a/d, chat_template_kwargs: {}}"
    found = read(tmp_path, f"chat_template_kwargs: {{effort: low}}\nmodels: [a/b, {own}]\n")
    assert found == [{"effort": "low"}, {"budget": 8}, {}]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("enable_thinking=false", "this is not JSON"),
        ("[enable_thinking]", "give names and values"),
        ("{enable_thinking: off}", "enable_thinking is true or false, not 'off'"),
        ("{enable_thinking: 0}", "enable_thinking is true or false, not 0"),
        ("{'a %}{{ 1 }}': 1}", ".* is not the name of a variable"),
        ("{tools: none}", "tools comes with each chat"),
        ("{levels: [1, 2]}", "levels must be true, false, a number or text"),
    ],
)
def test_a_bad_value_is_refused_with_its_line(tmp_path, typed, message):
    with pytest.raises(InputError, match=f"line 2: chat_template_kwargs: {message}"):
        read(tmp_path, f"models: a/b\nchat_template_kwargs: {typed}\n")


def test_the_shipped_template_has_them_as_defaults(qwen3, tmp_path):
    plan = planned(qwen3, chat_template_kwargs={"enable_thinking": False})
    write_tokenizer(plan.checkpoint, tmp_path)

    def prompt(folder, **kwargs):
        return AutoTokenizer.from_pretrained(folder).apply_chat_template(
            CHAT, tokenize=False, add_generation_prompt=True, **kwargs
        )

    trained = prompt(qwen3, enable_thinking=False)
    assert trained == prompt(qwen3) + NO_THOUGHTS
    assert prompt(tmp_path) == Tokenizer(tmp_path).render(CHAT) == trained
    assert prompt(tmp_path, enable_thinking=True) == prompt(qwen3)


def test_they_are_part_of_the_stages_keys(qwen3):
    plain = planned(qwen3).stage_keys
    changed = planned(qwen3, chat_template_kwargs={"enable_thinking": False}).stage_keys
    assert not set(plain.values()) & set(changed.values())


def test_a_variable_that_the_template_does_not_read_is_refused(qwen3, tmp_path):
    plan = planned(qwen3, chat_template_kwargs={"enable_thinkng": False})
    with pytest.raises(InputError, match="chat template does not read enable_thinkng"):
        write_tokenizer(plan.checkpoint, tmp_path)
