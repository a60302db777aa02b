"""`chat_template_kwargs`: the variables that a model's chat template was given in training."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator
from ruamel.yaml.scalarbool import ScalarBoolean

Value = bool | int | float | str
OF_EACH_CHAT = ("messages", "tools", "documents", "add_generation_prompt")
SWITCHES = {"true": True, "false": False}


def _variables(given: Any) -> dict[str, Value]:
    """From a mapping, or from the JSON that llama-server and vLLM take."""
    advice = 'give names and values, such as {"enable_thinking": false}.'
    try:
        variables = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        raise ValueError(f"this is not JSON; {advice}") from None
    if not isinstance(variables, dict):
        raise ValueError(advice)
    return {name: _value(name, value) for name, value in variables.items()}


def _value(name: Any, value: Any) -> Value:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"{name!r} is not the name of a variable.")
    if name in OF_EACH_CHAT:
        raise ValueError(f"{name} comes with each chat. Remove it.")
    if isinstance(value, ScalarBoolean):
        return bool(value)
    if not isinstance(value, Value):
        raise ValueError(f"{name} must be true, false, a number or text.")
    # To Jinja, the text "false" is true.
    meant: Value = SWITCHES.get(value.strip().lower(), value) if isinstance(value, str) else value
    if name == "enable_thinking" and not isinstance(meant, bool):
        raise ValueError(f"enable_thinking is true or false, not {meant!r}.")
    return meant


TemplateKwargs = Annotated[dict[str, Value], BeforeValidator(_variables)]
