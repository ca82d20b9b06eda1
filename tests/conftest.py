"""Fixtures and Hypothesis settings for all tests."""

import os

import pytest
from hypothesis import settings

from sse_chat._provider.registry import load_vendors
from sse_chat.testing import FakeServer

from .support.programs import RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def _list_api_key_variables():
    """Return the names of the API key environment variables (`api_key_env`) of all registered vendors."""
    variable_names = []
    for vendor in load_vendors().values():
        if isinstance(vendor.api_key_env, str):
            variable_names.append(vendor.api_key_env)
        elif vendor.api_key_env:
            variable_names.extend(vendor.api_key_env)
    return variable_names


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch):
    """Isolate the test from the real settings in the environment.

    Use `monkeypatch` to unset the API key, proxy, endpoint and cloud credential variables, and to disable AWS config
    files and EC2 metadata.
    """
    proxy_variables = [name for name in os.environ if name.lower().endswith("_proxy")]
    cloud_variables = [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]
    azure_variables = ["AZURE_OPENAI_ENDPOINT", "OPENAI_API_VERSION"]
    for name in (*_list_api_key_variables(), *proxy_variables, *cloud_variables, *azure_variables):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)


@pytest.fixture(autouse=True)
def isolated_vendor_registry():
    """Restore the vendor registry after the test, which may register vendors."""
    vendors = load_vendors()
    original_vendors = vendors.copy()
    yield
    vendors.clear()
    vendors.update(original_vendors)


@pytest.fixture
def serve():
    """Yield `start_server(*replies, **server_options)`, which starts a FakeServer. Close each server after the test."""
    servers = []

    def start_server(*replies, **server_options):
        server = FakeServer(*replies, **server_options)
        servers.append(server)
        return server

    yield start_server
    for server in servers:
        server.close()


@pytest.fixture
def redis_server():
    """Provide a running RedisServer with an empty database."""
    with RedisServer() as server:
        yield server
