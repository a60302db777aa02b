"""Keep some of a model's tokens, as a smaller checkpoint that every format takes like any other."""
