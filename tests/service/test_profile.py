import pytest

from edgeproof.service.profile import warn_if_ignored

PROFILES = """active = "local"
[profiles.local]
PREFECT_LOGGING_LEVEL = "INFO"
[profiles.cloud]
PREFECT_API_URL = "http://me:hunter22@127.0.0.1:1/api"
"""


@pytest.mark.parametrize(
    ("text", "chosen", "warnings"),
    [
        (PROFILES, "", 0),
        (PROFILES, "cloud", 1),
        (PROFILES.replace('"local"', '"cloud"'), "", 1),
        (PROFILES, "missing", 0),
        ("not TOML", "cloud", 0),
    ],
)
def test_an_ignored_server_is_mentioned_once(text, chosen, warnings, tmp_path, monkeypatch, caplog):
    (tmp_path / "profiles.toml").write_text(text)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    monkeypatch.setenv("PREFECT_PROFILE", chosen)
    warn_if_ignored.cache_clear()
    warn_if_ignored()
    warn_if_ignored()
    assert caplog.text.count("profile cloud names a server") == len(caplog.records) == warnings
    assert "hunter22" not in caplog.text
