"""Validation of model output against a JSON schema."""
