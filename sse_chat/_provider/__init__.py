"""The abstract base class of providers, and the implementation of a single request attempt."""
