"""The measurements of the `steps` suite: tool loops and partial JSON parsing, written idiomatically for each library.

Each factory takes a `ClientConfig` and returns `send_request()`, which blocks and returns the final result.
"""

import asyncio
import multiprocessing
import time

import pydantic

import sse_chat
from sse_chat.testing import FakeServer, Reply, Tool

from .clients import ClientConfig, create_async_openai_sdk, create_openai_sdk
from .workload import CHARACTERS_PER_JSON_DELTA, BenchmarkWorkload

_FINAL_RESPONSE_TOKENS = BenchmarkWorkload(40).build_tokens()
_TOOL_LOOP_PROMPT = "Refund order 7."
_TOOL_LOOP_CALL_COUNT = 100
_CONCURRENT_TOOL_COUNT = 8
_SERVER_LIFETIME_SECONDS = 600
_JSON_WARM_UP_WORKLOAD = BenchmarkWorkload(500, 0, "json")
_MIN_PARTIAL_VALUE_COUNT = 100


class Row(pydantic.BaseModel):
    id: int
    name: str


class Table(pydantic.BaseModel):
    rows: list[Row]


def look_up_order(number: int) -> str:
    """Get an order's status."""
    return "delivered"


def refund_order(number: int, reason: str) -> str:
    """Refund an order."""
    return "refunded"


def _run_tool_loop_server(url_queue):
    """Run a `FakeServer` that responds with two tool calls and then with text, and put its URL in `url_queue`."""
    steps_by_turn = [
        [Tool("look_up_order", {"number": 7})],
        [Tool("refund_order", {"number": 7, "reason": "It is broken."})],
        _FINAL_RESPONSE_TOKENS,
    ]

    def handle_request(request):
        tool_result_count = request.body.count(b"tool_call_id")
        return Reply(*steps_by_turn[tool_result_count])

    server = FakeServer(handle_request, record=False)
    url_queue.put(server.url)
    time.sleep(_SERVER_LIFETIME_SECONDS)


def create_tool_loop_client(config):
    tool_loop = sse_chat.ToolLoop(config.create_provider(), [look_up_order, refund_order])
    return lambda: "".join(tool_loop.stream(_TOOL_LOOP_PROMPT))


def create_pydantic_ai_client(config):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=create_async_openai_sdk(config))
    agent = Agent(OpenAIChatModel("m", provider=provider), tools=[look_up_order, refund_order])
    asyncio_runner = asyncio.Runner()

    async def run_agent():
        async with agent.run_stream(_TOOL_LOOP_PROMPT) as result:
            return "".join([text async for text in result.stream_text(delta=True)])

    return lambda: asyncio_runner.run(run_agent())


def create_partials_client(config):
    provider = config.create_provider()

    def send_request():
        stream = provider.stream(config.messages, response_format=Table)
        partial_value_count = sum(1 for _ in stream.partials())
        assert partial_value_count > _MIN_PARTIAL_VALUE_COUNT
        return stream.result().parsed

    return send_request


def create_openai_partials_client(config):
    open_stream = create_openai_sdk(config).chat.completions.stream

    def send_request():
        with open_stream(model="m", messages=config.messages, response_format=Table) as stream:
            partial_value_count = sum(1 for event in stream if event.type == "content.delta" and event.parsed)
            assert partial_value_count > _MIN_PARTIAL_VALUE_COUNT
            return stream.get_final_completion().choices[0].message.parsed

    return send_request


_TOOL_LOOP_CLIENT_FACTORIES = {"ToolLoop": create_tool_loop_client, "pydantic-ai": create_pydantic_ai_client}
_PARTIALS_CLIENT_FACTORIES = {"partials()": create_partials_client, "openai": create_openai_partials_client}


def _measure_cpu_per_call(send_request, expected_result, call_count):
    start_cpu_time = time.process_time()
    for _ in range(call_count):
        result = send_request()
        assert result == expected_result
    return {"cpu_per_call": (time.process_time() - start_cpu_time) / call_count}


def measure_tool_loop(origin, client):
    """Return the mean CPU time that `client` uses for one tool loop.

    The requests go to a `FakeServer` in a child process, so `origin` is unused.
    """
    url_queue = multiprocessing.Queue()
    server_process = multiprocessing.Process(target=_run_tool_loop_server, args=[url_queue], daemon=True)
    server_process.start()
    send_request = _TOOL_LOOP_CLIENT_FACTORIES[client](ClientConfig(url_queue.get()))
    # Warm up the client.
    send_request()
    metrics = _measure_cpu_per_call(send_request, "".join(_FINAL_RESPONSE_TOKENS), _TOOL_LOOP_CALL_COUNT)
    server_process.kill()
    return metrics


def measure_concurrent_tools(origin):
    """Return the duration of a streamed loop whose first response calls eight tools of 1 s each.

    The requests go to a `FakeServer`, so `origin` is unused.
    """

    def wait_one_second():
        time.sleep(1)

    calls = [Tool("wait_one_second") for _ in range(_CONCURRENT_TOOL_COUNT)]
    with FakeServer("Warm-up.", Reply(*calls), "Done.") as server:
        tool_loop = sse_chat.ToolLoop(server.provider(), [wait_one_second], max_concurrent_tools=_CONCURRENT_TOOL_COUNT)
        tool_loop.chat(_TOOL_LOOP_PROMPT)
        start_time = time.perf_counter()
        result = tool_loop.stream(_TOOL_LOOP_PROMPT).result()
        total_time = time.perf_counter() - start_time
    assert len(result.messages) == _CONCURRENT_TOOL_COUNT + 2
    return {"total_time": total_time}


def measure_partial_json(origin, client, document_bytes):
    """Return the CPU time that `client` uses to stream a JSON document from `origin` and parse its partial values.

    The size of the document is approximately `document_bytes`.
    """
    create_client = _PARTIALS_CLIENT_FACTORIES[client]
    # Warm up the client.
    create_client(ClientConfig(origin + _JSON_WARM_UP_WORKLOAD.build_path()))()
    workload = BenchmarkWorkload(document_bytes // CHARACTERS_PER_JSON_DELTA, 0, "json")
    send_request = create_client(ClientConfig(origin + workload.build_path()))
    expected_table = Table.model_validate_json("".join(workload.build_tokens()))
    return _measure_cpu_per_call(send_request, expected_table, call_count=1)
