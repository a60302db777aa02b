"""Whether a verdict on the first probes could be chance."""

from edgeproof.records.manifest import Check, Manifest

STANDARD_ERRORS = 3
"""More than the usual two, since a passage's tokens are not independent."""
ERRORS = {
    "max_kl": "kl_error",
    "min_top1": "top1_error",
    "max_perplexity_ratio": "perplexity_ratio_error",
}


def is_undecided(manifest: Manifest) -> bool:
    """Whether a figure of the parity gate is near its limit, and nothing else has failed."""
    near = [check for check in manifest.checks if _is_near(check, manifest)]
    failed = [check for check in manifest.checks if check.status == "failed"]
    return bool(near) and all(check in near for check in failed if check.gate != "task")


def _is_near(check: Check, manifest: Manifest) -> bool:
    if check.gate != "parity" or check.key not in ERRORS:
        return False
    error = manifest.metrics.get(ERRORS[check.key])
    if check.value is None or check.limit is None or error is None:
        return False
    return abs(check.value - check.limit) < STANDARD_ERRORS * error
