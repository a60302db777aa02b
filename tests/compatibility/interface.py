"""The public interface, a name to a line: `python -m tests.compatibility.interface`."""

import inspect

import typer

import edgeproof
from edgeproof.cli.commands import app
from edgeproof.config.gates import Gates
from edgeproof.config.pipeline import Model, Pipeline, Ray
from edgeproof.config.recipe import RECIPES, built_in
from edgeproof.config.target import Target
from edgeproof.flows import deployed


def parameters(owner, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "" if each.kind is each.KEYWORD_ONLY else f"{position}: "
        yield f"{owner}({place}{each.name}{'' if each.default is each.empty else '=…'})"


def interface():
    for name in edgeproof.__all__:
        yield f"edgeproof.{name}"
        if inspect.isfunction(thing := getattr(edgeproof, name)):
            yield from parameters(f"edgeproof.{name}", thing)
        yield from (f"edgeproof.{name}.{field}" for field in getattr(thing, "model_fields", ()))
    for name, command in typer.main.get_command(app).commands.items():
        yield f"edgeproof {name}"
        yield from (f"edgeproof {name} {flag}" for each in command.params for flag in each.opts)
    for keys in (Pipeline, Model, Gates, Target, Ray, deployed.Resources):
        yield from (f"{keys.__name__} key {key}" for key in keys.model_fields)
    yield from {f"Recipe key {key}" for kind in RECIPES.values() for key in kind.model_fields}
    for flow in (deployed.convert, deployed.run):
        yield from parameters(flow.name, flow.fn)
    yield from (f"recipe {name}" for name in built_in())


if __name__ == "__main__":
    print(*interface(), sep="\n")
