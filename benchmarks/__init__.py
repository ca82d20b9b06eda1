"""Benchmarks that compare sse_chat with other clients. Run `python -m benchmarks --help`."""
