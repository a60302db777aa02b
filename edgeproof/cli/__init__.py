"""The `edgeproof` command. Each command imports what it needs, so that `--help` is instant."""

import gc
import logging
import sys

from edgeproof.cli.commands import app
from edgeproof.errors import EdgeproofError, InputError, describe
from edgeproof.text.names import printable


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"warning: {printable(record.getMessage())}", file=sys.stderr)


def main() -> None:
    # Prefect, MLflow and torch make a great many objects as they load, and no garbage.
    gc.set_threshold(50_000)
    logger = logging.getLogger("edgeproof")
    logger.handlers = [_Warnings(logging.WARNING)]
    logger.propagate = False
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (EdgeproofError, OSError) as error:
        print(f"error: {printable(describe(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
