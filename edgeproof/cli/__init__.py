"""The `edgeproof` command. Each command imports what it needs, so that `--help` is instant."""

import sys

from edgeproof.cli.commands import app
from edgeproof.errors import EdgeproofError, InputError, describe
from edgeproof.text.names import printable


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (EdgeproofError, OSError) as error:
        print(f"error: {printable(describe(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
