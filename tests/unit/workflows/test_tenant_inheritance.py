"""Tests of the inheritance of a workflow's `tenant` by the calls inside the workflow."""

import threading

from sse_chat import ChatRequest, StreamAsyncExecutor, Workflow
from sse_chat.testing import Reply, Wait

from ...support.calls import TEST_TIMEOUT


def test_calls_in_nested_workflows_inherit_tenant_without_deadlock(serve):
    records = []
    with StreamAsyncExecutor(max_per_tenant=1) as executor:
        provider = serve("a").provider(observers=[records.append], executor=executor)

        def call_each_client_method(run, request):
            assert request.tenant == "acme"
            provider.chat(ChatRequest("hi"))
            provider.stream_chat("hi").result(TEST_TIMEOUT)
            provider.stream("hi").result(TEST_TIMEOUT)
            list(provider.map(["hi", "hi"]))
            run.answer(provider, "hi")

        inner_workflow = Workflow(call_each_client_method, executor=executor)

        def call_inner_workflow(run, request):
            inner_workflow.stream_chat("hi").result(TEST_TIMEOUT)
            run.answer(inner_workflow, "hi")
            provider.chat("hi", tenant="other")
            provider.chat(ChatRequest("hi", tenant=0))

        Workflow(call_inner_workflow, executor=executor).stream_chat("hi", tenant="acme").result(TEST_TIMEOUT)
        provider.chat("hi")
    assert [record.tenant for record in records] == [*["acme"] * 12, "other", 0, None]


def test_streams_in_synchronous_workflow_count_toward_tenant_limit(serve):
    resume_event = threading.Event()
    with StreamAsyncExecutor(max_per_tenant=1) as executor:
        provider = serve(Reply(Wait(resume_event), "a")).provider(executor=executor)

        def start_two_streams(run, request):
            provider.stream_chat("hi")
            provider.stream_chat("hi")

        Workflow(start_two_streams).chat("hi", tenant="acme")
        stats = executor.stats()
        resume_event.set()
    assert stats.running == 1
    assert stats.queued == 1
