"""Probe text, written for edgeproof. The quantiser never sees it."""

from importlib.resources import files


def passage(name: str) -> str:
    return (files(__name__) / f"{name}.txt").read_text(encoding="utf-8")
