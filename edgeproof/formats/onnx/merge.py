"""Several dtypes of one model share a folder, and so a config.json."""

from typing import Any

SECTION = "transformers.js_config"
DATA_FILES = "use_external_data_format"


def merge_config(published: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The new config, still describing the dtypes that were published before it.

    The default dtype stays the published one, so that adding a dtype changes nobody's page.
    """
    before, after = published.get(SECTION) or {}, new.get(SECTION) or {}
    counts = before.get(DATA_FILES) or {}
    if not isinstance(counts, dict):  # One count for every file; "model" matches any dtype.
        counts = {"model": int(counts)}
    section = before | after | {DATA_FILES: counts | after.get(DATA_FILES, {})}
    if "dtype" in before:
        section["dtype"] = before["dtype"]
    return new | {SECTION: section}
