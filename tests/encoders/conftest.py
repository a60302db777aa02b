from functools import cache

import pytest

from tests.encoders import sources


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """A tiny model's folder, by family and kind. Tests that change it must copy it first."""

    @cache
    def folder(family="bert", kind="embedder"):
        path = tmp_path_factory.mktemp("encoders") / f"{family}-{kind}"
        if (family, kind) == ("gemma3_text", "embedder"):
            return sources.embedding_gemma(path)
        pooling = {"qwen3": "lasttoken", "modernbert": "cls"}.get(family, "mean")
        return sources.save(
            path, family, kind, **({"pooling": pooling} if kind == "embedder" else {})
        )

    return folder
