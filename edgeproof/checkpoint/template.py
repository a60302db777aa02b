"""Give a chat template's variables the values that the model was trained with."""

import json
import re
from collections.abc import Mapping

from edgeproof.errors import InputError


def variables_in(template: str) -> set[str]:
    """Every word of a template, which includes each variable that it reads."""
    return set(re.findall(r"\w+", template))


def defaults_header(template: str, values: Mapping[str, object]) -> str:
    """Jinja that sets each variable that the template reads, unless its caller has set it.

    Each line ends in a block, which swallows the line's end and nothing of the template.
    """
    read = variables_in(template)
    lines = [
        f"{{% if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
        for name, value in values.items()
        if name in read
    ]
    return "".join(line for line in lines if line not in template)


def with_defaults(templates: Mapping[str, str], kwargs: Mapping[str, object]) -> dict[str, str]:
    """The templates by name, rendering as they do under `chat_template_kwargs`.

    So an app that passes none, or cannot, still gets the prompts of training.
    """
    read = variables_in("\n".join(templates.values()))
    for name in kwargs:
        if name not in read:
            raise InputError(
                f"chat_template_kwargs: the model's chat template does not read {name}. "
                "Check the spelling, or remove it."
            )
    return {name: defaults_header(text, kwargs) + text for name, text in templates.items()}


def undated(template: str) -> str:
    """The template, printing the format of a date between "Zd" and "dZ" in place of today's."""
    return "{% macro strftime_now(form) %}Zd{{ form }}dZ{% endmacro %}\n" + template


def _literal(value: object) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
