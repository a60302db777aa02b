"""Recipes, gates and pipelines, as users write them."""
