"""Concurrency primitives: cancellation tokens, timers, the selector loop, background threads, fork and shutdown."""
