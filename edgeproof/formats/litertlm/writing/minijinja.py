"""Restate a chat template, which is written for Python's Jinja, in the engine's minijinja.

That has no methods, no `break`, other tests for none and for sequences, and prints values as Rust
does. The engine's own rewriting, by regular expressions, finds nothing to change in the result.
Names that start with `py_` are the macros of `python.jinja`.
"""

import json
import re
from collections.abc import Iterator, Sequence

from jinja2 import Environment
from jinja2 import nodes as j

from edgeproof.errors import InputError

PARSER = Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
GENERATION_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "lteq": "<=", "gt": ">", "gteq": ">="}
COMPARISONS |= {"in": "in", "notin": "not in"}
METHODS = {
    ("get", 1): "({0}[{1}] if {1} in {0} else none)",
    ("get", 2): "({0}[{1}] if {1} in {0} else {2})",
    ("items", 0): "({0} | items | list)",
    ("keys", 0): "({0} | list)",
    ("values", 0): "({0} | items | map('last') | list)",
    ("join", 1): "({1} | join({0}))",
    ("replace", 2): "({0} | replace({1}, {2}))",
    ("count", 1): "(({0} | split({1}) | list | length) - 1)",
    ("find", 1): "(({0} | split({1}) | first | length) if {1} in {0} else -1)",
    ("split", 0): "({0} | split | list)",
    ("split", 1): "({0} | split({1}) | list)",
    ("split", 2): "({0} | split({1}, {2}) | list)",
    ("splitlines", 0): "({0} | lines)",
    ("startswith", 1): "({0} is startingwith({1}))",
    ("endswith", 1): "({0} is endingwith({1}))",
    ("strip", 0): "({0} | trim)",
    ("strip", 1): "({0} | trim({1}))",
    **{(name, 0): f"({{0}} | {name})" for name in ("lower", "upper", "title", "capitalize")},
    **{(name, 0): f"({{0}} | {name})" for name in ("lstrip", "rstrip")},
    **{(name, 1): f"({{0}} | {name}({{1}}))" for name in ("lstrip", "rstrip")},
}
"""By name and number of arguments. `{0}` is the object."""
FILTERS = {
    "string": "py_str({0})",
    "trim": "(py_str({0}) | trim)",
    "length": "({0} | default('') | length)",
    "count": "({0} | default('') | length)",
    "items": "({0} | default({{}}) | items | list)",
}
"""Those that differ, when they have no argument."""
TESTS = {
    "none": "({0} == none)",
    "iterable": "({0} is iterable and {0} != none)",
    "sequence": "({0} is iterable and {0} != none)",
    "number": "({0} is number or {0} is boolean)",
}
JSON_ARGUMENTS = ("ensure_ascii", "indent", "separators", "sort_keys")


def translate(template: str) -> str:
    """A tag to a line, each of which swallows the line's end."""
    scoped = GENERATION_TAG.sub(r"\1with\2", template)  # Those tags only mark text for training.
    return "\n".join(_statements(PARSER.parse(scoped).body, loop=0))


def literal(value: object) -> str:
    if value is None:
        return "none"
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(r"(\.\w+)\(", r"\1\\u0028", text)  # The engine would rewrite it as a method.


def _tag(text: str) -> str:
    return f"{{% {text} -%}}"


def _statements(body: Sequence[j.Node], loop: int) -> Iterator[str]:
    """`loop` is the depth of the innermost loop, which names its flags."""
    for index, node in enumerate(body):
        yield from _statement(node, loop)
        if _leaves_loop(node):
            yield _tag(f"if not loop_{loop}.skipping")
            yield from _statements(body[index + 1 :], loop)
            yield _tag("endif")
            return


def _leaves_loop(node: j.Node) -> bool:
    """Whether it has a `break` or `continue` of the loop that it is in."""
    if isinstance(node, j.Break | j.Continue):
        return True
    return not isinstance(node, j.For) and any(map(_leaves_loop, node.iter_child_nodes()))


def _statement(node: j.Node, loop: int) -> Iterator[str]:
    match node:
        case j.Output():
            yield from (f"{{{{ {_text(each)} -}}}}" for each in node.nodes)
        case j.If():
            for index, branch in enumerate((node, *node.elif_)):
                yield _tag(f"{'elif' if index else 'if'} {_expression(branch.test)}")
                yield from _statements(branch.body, loop)
            if node.else_:
                yield _tag("else")
                yield from _statements(node.else_, loop)
            yield _tag("endif")
        case j.For():
            yield from _loop(node, loop + 1)
        case j.Break() | j.Continue():
            yield _tag(f"set loop_{loop}.skipping = true")
            yield _tag(f"set loop_{loop}.ended = {literal(isinstance(node, j.Break))}")
        case j.Assign():
            yield _tag(f"set {_target(node.target)} = {_expression(node.node)}")
        case j.AssignBlock():
            yield _tag(f"set {_target(node.target)}")
            yield from _statements(node.body, loop)
            yield _tag("endset")
            if node.filter:
                name = _target(node.target)
                yield _tag(f"set {name} = {_filter(node.filter, name)}")
        case j.With():
            yield _tag("with")
            for target, value in zip(node.targets, node.values, strict=True):
                yield _tag(f"set {_target(target)} = {_expression(value)}")
            yield from _statements(node.body, loop)
            yield _tag("endwith")
        case j.Macro():
            yield from _macro(node)
        case _:
            raise _unknown(node)


def _loop(node: j.For, loop: int) -> Iterator[str]:
    leaves = any(map(_leaves_loop, node.body))
    condition = f" if {_expression(node.test)}" if node.test else ""
    recursive = " recursive" if node.recursive else ""
    if leaves:
        yield _tag(f"set loop_{loop} = namespace(ended=false)")
    yield _tag(f"for {_target(node.target)} in {_expression(node.iter)}{condition}{recursive}")
    if leaves:
        yield _tag(f"set loop_{loop}.skipping = false")
        yield _tag(f"if not loop_{loop}.ended")
    yield from _statements(node.body, loop)
    if leaves:
        yield _tag("endif")
    if node.else_:
        yield _tag("else")
        yield from _statements(node.else_, loop - 1)
    yield _tag("endfor")


def _macro(node: j.Macro) -> Iterator[str]:
    required = len(node.args) - len(node.defaults)
    parameters = [each.name for each in node.args[:required]]
    for each, default in zip(node.args[required:], node.defaults, strict=True):
        parameters.append(f"{each.name}={_expression(default)}")
    yield _tag(f"macro {node.name}({', '.join(parameters)})")
    # A macro sees only the names that it reads, and setting an attribute does not count.
    for name in sorted({each.name for each in node.find_all(j.NSRef)}):
        yield _tag(f"set _ = {name}")
    yield from _statements(node.body, loop=0)
    yield _tag("endmacro")


def _target(node: j.Node) -> str:
    if isinstance(node, j.NSRef):
        return f"{node.name}.{node.attr}"
    if isinstance(node, j.Tuple):
        return f"({', '.join(map(_target, node.items))})"
    return _expression(node)


def _text(node: j.Expr) -> str:
    """An expression as Python would print it."""
    is_text = isinstance(node, j.TemplateData | j.Concat)
    if is_text or (isinstance(node, j.Const) and isinstance(node.value, str)):
        return _expression(node)
    return f"py_str({_expression(node)})"


def _expression(node: j.Node) -> str:
    """In brackets, unless it binds tightly."""
    match node:
        case j.TemplateData():
            return literal(node.data)
        case j.Const():
            return literal(node.value)
        case j.Name():
            return node.name
        case j.Getattr():
            return f"{_expression(node.node)}[{literal(node.attr)}]"
        case j.Getitem():
            return f"{_expression(node.node)}[{_expression(node.arg)}]"
        case j.Slice():
            ends = (node.start, node.stop, node.step) if node.step else (node.start, node.stop)
            return ":".join(_expression(end) if end else "" for end in ends)
        case j.List() | j.Tuple():
            return f"[{', '.join(map(_expression, node.items))}]"
        case j.Dict():
            pairs = (f"{_expression(each.key)}: {_expression(each.value)}" for each in node.items)
            return f"({{ {', '.join(pairs)} }})"
        case j.Concat():
            return f"({' ~ '.join(map(_text, node.nodes))})"
        case j.BinExpr():
            return f"({_expression(node.left)} {node.operator} {_expression(node.right)})"
        case j.UnaryExpr():
            return f"({node.operator} {_expression(node.node)})"
        case j.Compare():
            lefts = (node.expr, *(each.expr for each in node.ops))
            steps = (
                f"{_expression(left)} {COMPARISONS[each.op]} {_expression(each.expr)}"
                for left, each in zip(lefts, node.ops, strict=False)
            )
            return f"({' and '.join(steps)})"
        case j.CondExpr():
            otherwise = f" else {_expression(node.expr2)}" if node.expr2 else ""
            return f"({_expression(node.expr1)} if {_expression(node.test)}{otherwise})"
        case j.Call():
            return _call(node)
        case j.Filter():
            return _filter(node)
        case j.Test():
            subject = _expression(node.node)
            if node.name in TESTS:
                return TESTS[node.name].format(subject)
            return f"({subject} is {node.name}({_arguments(node)}))"
    raise _unknown(node)


def _call(node: j.Call) -> str:
    if not isinstance(node.node, j.Getattr):
        return f"{_expression(node.node)}({_arguments(node)})"
    owner = _expression(node.node.node)
    name = node.node.attr
    spelling = METHODS.get((name, len(node.args)))
    if not spelling or node.kwargs:  # It is an error only if a chat leads here.
        return f"{owner}.{name}({_arguments(node)})"
    if name.endswith("with") and isinstance(node.args[0], j.Tuple):
        choices = (spelling.format(owner, _expression(each)) for each in node.args[0].items)
        return f"({' or '.join(choices)})"
    return spelling.format(owner, *map(_expression, node.args))


def _filter(node: j.Filter, block: str = "") -> str:
    """`block` is what a filter with nothing on its left is given."""
    if isinstance(node.node, j.Filter):
        subject = _filter(node.node, block)
    else:
        subject = _expression(node.node) if node.node else block
    if node.name == "tojson":
        given = dict(zip(JSON_ARGUMENTS, node.args, strict=False))
        given |= {str(each.key): each.value for each in node.kwargs}
        given.pop("ensure_ascii", None)
        settings = [f"{name}={_expression(value)}" for name, value in given.items()]
        return f"py_json({subject}, {', '.join(settings)})" if given else f"({subject} | tojson)"
    if node.name in FILTERS and not node.args and not node.kwargs:
        return FILTERS[node.name].format(subject)
    return f"({subject} | {node.name}({_arguments(node)}))"


def _arguments(node: j.Call | j.Filter | j.Test) -> str:
    arguments = list(map(_expression, node.args))
    if node.dyn_args:
        arguments.append(f"*{_expression(node.dyn_args)}")
    arguments += [f"{each.key}={_expression(each.value)}" for each in node.kwargs]
    if node.dyn_kwargs:
        arguments.append(f"**{_expression(node.dyn_kwargs)}")
    return ", ".join(arguments)


def _unknown(node: j.Node) -> InputError:
    return InputError(
        f"Line {node.lineno} of the chat template has a {type(node).__name__}, which LiteRT-LM's "
        "templates lack. Write it another way, or use another format."
    )
