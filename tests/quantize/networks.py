"""A model as the quantiser takes it, on either route."""

from edgeproof.config.recipe import Recipe
from edgeproof.formats import FORMATS
from edgeproof.formats.fallback.network import ModuleNetwork
from edgeproof.graph.trace import trace
from edgeproof.quantize.graph_network import GraphNetwork
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.store import Weights


def scheme(recipe, route="direct"):
    return FORMATS[recipe.format].scheme(recipe, route)


def network_of(model, recipe, folder):
    """By the recipe's `route`. The fallback's takes the model over."""
    folder.mkdir(exist_ok=True)
    weights = Weights(model.requires_grad_(False).get_parameter, folder)
    if recipe.route == "second":
        return ModuleNetwork(model, weights, scheme(recipe, "second"))
    return GraphNetwork(trace("tiny", model, 128), weights, scheme(recipe))


def quantized(model, keys, rows, folder):
    """The quantiser's record. Its integers are in the folder."""
    recipe = Recipe.model_validate(keys)
    return quantize_model(network_of(model, recipe, folder), recipe, rows)
