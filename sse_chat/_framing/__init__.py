"""Incremental parsers for HTTP bodies, lines, events and JSON payloads. This package uses no I/O and no threads."""
