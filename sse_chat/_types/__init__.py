"""Data types: requests, results, settings and exceptions. This package imports no other layer."""
