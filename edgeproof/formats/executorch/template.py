"""Chat templates that are right in React Native, and give the same ids everywhere else."""

import json
import re

NEVER_GIVEN = {"tools": "none", "documents": "none"}
"""transformers sets these to none where they are not used. React Native leaves them undefined."""


def self_contained(templates: dict[str, str], special: dict[str, str], lead: str) -> dict[str, str]:
    """React Native renders only the default one, and gives it no special tokens.

    `lead` is text for each to start with.
    """
    if {"default", "tool_use"} <= set(templates):
        tools, plain = (_enclosed(templates[name]) for name in ("tool_use", "default"))
        either = f"{{% if tools is not none %}}\n{tools}{{% else %}}\n{plain}{{% endif %}}"
        templates = templates | {"default": either}
    values = {name: json.dumps(token, ensure_ascii=False) for name, token in special.items()}
    return {
        name: _header(template, values | NEVER_GIVEN, lead) + template
        for name, template in templates.items()
    }


def _header(template: str, values: dict[str, str], lead: str) -> str:
    """Each line ends in a block, which swallows the line's end and nothing of the template."""
    words = set(re.findall(r"\w+", template))
    lines = [
        f"{{% if {name} is not defined %}}{{% set {name} = {value} %}}{{% endif %}}\n"
        for name, value in values.items()
        if name in words
    ]
    lines += [f"{{% if true %}}{{{{ '{lead}' }}}}{{% endif %}}\n"] if lead else []
    return "".join(lines)


def _enclosed(template: str) -> str:
    """Jinja drops a template's last line end, and the spaces before a block."""
    return template.removesuffix("\n") + "{{ '' }}"
