"""Tests of the `metadata` option."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal
from types import MappingProxyType
from uuid import uuid4

import pytest

from sse_chat import ChatRequest, ConfigError, Router, Workflow
from sse_chat.testing import Reply, Wait

from ...support.calls import TEST_TIMEOUT
from ...support.protocols import PROTOCOL_PROVIDERS


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
def test_metadata_with_non_json_values_is_recorded_and_not_sent(serve, provider_class):
    records = []
    server = serve("a")
    provider = server.provider(provider_class, observers=[records.append])
    metadata = {"user": uuid4(), "time": datetime.now(UTC), "budget": Decimal("1.5"), "lock": threading.Lock()}
    provider.chat("hi", metadata=metadata)
    Router([provider]).chat("hi", metadata=MappingProxyType(metadata))
    provider.chat("hi")
    assert [record.metadata for record in records] == [metadata, metadata, {}]
    assert server.requests[0].json == server.requests[1].json == server.requests[2].json


def test_metadata_mutated_during_call_is_recorded_unchanged(serve):
    records = []
    resume_event = threading.Event()
    provider = serve(Reply(Wait(resume_event), "a")).provider(observers=[records.append])
    metadata = {"tags": ["a"], "user": ({"roles": {"admin"}},)}
    handle = provider.stream_chat("hi", metadata=metadata)
    metadata["tags"].append("b")
    metadata["user"][0]["roles"].clear()
    metadata["other"] = 1
    resume_event.set()
    handle.result(TEST_TIMEOUT)
    assert records[0].metadata == {"tags": ["a"], "user": ({"roles": {"admin"}},)}


def test_calls_in_nested_workflows_inherit_merged_metadata(serve):
    records = []
    workflow_records = []
    provider = serve("a").provider(observers=[records.append])

    def call_each_client_method(run, request):
        options = {"metadata": {"feature": "call"}}
        provider.chat(ChatRequest("hi", **options))
        provider.stream("hi", **options).result(TEST_TIMEOUT)
        list(provider.map(["hi", "hi"], **options))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run.answer, provider, "hi", **options).result(TEST_TIMEOUT)
            pool.submit(contextvars.copy_context().run, provider.chat, "hi", **options).result(TEST_TIMEOUT)
        provider.chat("hi")

    inner_workflow = Workflow(call_each_client_method, observers=[workflow_records.append])
    outer_workflow = Workflow(
        lambda run, request: run.answer(inner_workflow, "hi", metadata={"feature": "inner"}),
        observers=[workflow_records.append],
    )
    outer_workflow.stream_chat("hi", metadata={"user": 7, "feature": "outer"}).result(TEST_TIMEOUT)
    expected_features = [*["call"] * 6, "inner", "inner", "outer"]
    assert [record.metadata for record in records + workflow_records] == [
        {"user": 7, "feature": feature} for feature in expected_features
    ]


def test_request_with_invalid_metadata_raises_config_error():
    with pytest.raises(ConfigError, match="metadata must be a dict"):
        ChatRequest("hi", metadata=["a"])
    cyclic_metadata = {}
    cyclic_metadata["self"] = cyclic_metadata
    with pytest.raises(ConfigError, match="metadata contains itself"):
        ChatRequest("hi", metadata=cyclic_metadata)
