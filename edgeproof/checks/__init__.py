"""Judge any Runner against the reference. Nothing here knows a file format."""
