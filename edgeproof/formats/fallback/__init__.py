"""What formats share on the fallback route, which takes the models that have no graph."""
