"""Chat templates that are right in React Native, and give the same ids everywhere else."""

from edgeproof.checkpoint.template import defaults_header

NEVER_GIVEN = {"tools": None, "documents": None}
"""transformers sets these to none where they are not used. React Native leaves them undefined."""


def self_contained(templates: dict[str, str], special: dict[str, str], lead: str) -> dict[str, str]:
    """React Native renders only the default one, and gives it no special tokens.

    `lead` is text for each to start with.
    """
    if {"default", "tool_use"} <= set(templates):
        tools, plain = (_enclosed(templates[name]) for name in ("tool_use", "default"))
        either = f"{{% if tools is not none %}}\n{tools}{{% else %}}\n{plain}{{% endif %}}"
        templates = templates | {"default": either}
    opening = f"{{% if true %}}{{{{ '{lead}' }}}}{{% endif %}}\n" if lead else ""
    return {
        name: defaults_header(template, special | NEVER_GIVEN) + opening + template
        for name, template in templates.items()
    }


def _enclosed(template: str) -> str:
    """Jinja drops a template's last line end, and the spaces before a block."""
    return template.removesuffix("\n") + "{{ '' }}"
