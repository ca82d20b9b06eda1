"""Workflows, which run a multi-step function as one call, and the tool loop that is built on them."""
