"""The data that is stored or returned."""
