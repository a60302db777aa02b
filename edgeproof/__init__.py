"""Convert language models, check each file in its real runtime, and publish what passes."""

import os

# Telemetry stays off unless the user turns it on. MLflow ignores DO_NOT_TRACK=1.
for _name, _value in {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}.items():
    os.environ.setdefault(_name, _value)
