"""The package version."""

__version__ = "0.3.0"
"""The version of the package, as a string."""
