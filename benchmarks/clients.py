"""The clients under test, each written idiomatically and with the performance settings that its documentation gives.

Each factory takes a `ClientConfig` and returns `send_request(on_text)`, which blocks until the response is complete.
The imports are inside the factories, so that a process loads only the client that it measures.
"""

import asyncio
import os
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import orjson

import sse_chat
from sse_chat import providers
from sse_chat._bench.load import NonBlockingRecorderCallback, RecorderCallback

API_KEY = "sk-benchmark"

_REQUEST_HEADERS = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
_MAX_QUEUE = 4096
_HTTP_TIMEOUT_SECONDS = 600
_MAX_HUB_STREAM_BYTES = 256 * 1024 * 1024


@dataclass
class ClientConfig:
    """The endpoint, the concurrency and the prompt of a client."""

    base_url: str
    ca_file: str | None = None
    worker_count: int = 4
    messages: list = field(default_factory=lambda: [{"role": "user", "content": "Tell a story."}])
    use_selector: bool = True

    def create_provider(self, class_name="OpenAICompatible", **overrides):
        """Create a provider of the class named `class_name`, which sends its requests to `base_url`.

        `overrides` replaces the default constructor arguments, which include a new executor with `worker_count`
        workers.
        """
        defaults = {
            "base_url": self.base_url,
            "verify": self.ca_file or True,
            "proxies": {},
            "executor": sse_chat.StreamAsyncExecutor(self.worker_count, _MAX_QUEUE, use_selector=self.use_selector),
        }
        provider_class = getattr(providers, class_name)
        return provider_class("m", api_key=API_KEY, **(defaults | overrides))

    def encode_request_body(self, is_streaming):
        return orjson.dumps({"model": "m", "messages": self.messages, "stream": is_streaming})

    def create_httpx_client(self, sdk_module, class_name="DefaultHttpxClient"):
        """Create an HTTP client without a connection limit, for the SDK `sdk_module` (`openai` or `anthropic`).

        `class_name` is the name of the client class in `sdk_module`.
        """
        limits_class = type(sdk_module.DEFAULT_CONNECTION_LIMITS)
        limits = limits_class(max_connections=None, max_keepalive_connections=self.worker_count)
        verify = ssl.create_default_context(cafile=self.ca_file) if self.ca_file else True
        client_class = getattr(sdk_module, class_name)
        return client_class(limits=limits, verify=verify, trust_env=False, timeout=_HTTP_TIMEOUT_SECONDS)


class _TextCallback(sse_chat.StreamCallback):
    """A callback that passes content, thinking and tool arguments to `on_text`."""

    def __init__(self, on_text):
        # Bound directly, because a forwarding method would add a function call per token.
        self.on_content = on_text
        self.on_thinking = on_text

    def on_tool_call(self, call):
        self.on_content(call.arguments)


def _wrap_stream_chat(chat_client, config):
    """Return a `send_request` function that calls `chat_client.stream_chat` with `config.messages`."""
    return lambda on_text: chat_client.stream_chat(config.messages, _TextCallback(on_text)).result()


def create_callback_client(config, class_name="OpenAICompatible"):
    return _wrap_stream_chat(config.create_provider(class_name), config)


def create_router_client(config):
    call_records = []
    router = sse_chat.Router([config.create_provider(), config.create_provider()], observers=[call_records.append])
    return _wrap_stream_chat(router, config)


def create_workflow_client(config):
    provider = config.create_provider()
    workflow = sse_chat.Workflow(lambda run, request: run.answer(provider, request))
    return _wrap_stream_chat(workflow, config)


def create_non_streaming_client(config):
    provider = config.create_provider()
    return lambda on_text: on_text(provider.chat(config.messages).content)


def create_text_iterator_client(config):
    provider = config.create_provider()

    def send_request(on_text):
        for text in provider.stream(config.messages):
            on_text(text)

    return send_request


def create_event_iterator_client(config):
    provider = config.create_provider()

    def send_request(on_text):
        for event in provider.stream(config.messages).events():
            on_text(event.text)

    return send_request


def parse_relay_text(body):
    events = sse_chat.sse.decode([body])
    return "".join(orjson.loads(event.data)["text"] for event in events if event.event == "content")


def parse_ai_sdk_text(body):
    chunks = (orjson.loads(event.data) for event in sse_chat.sse.decode([body]) if event.data != "[DONE]")
    return "".join(chunk.get("delta", "") for chunk in chunks)


def _consume_wsgi_response(response, parse_text, on_text):
    """Read the body of `response`, and call `on_text` with a function that returns `parse_text(body)`.

    In production a browser parses the events, so `measure_cpu` calls that function after it stops measuring CPU time.
    """
    body = b"".join(response)
    on_text(partial(parse_text, body))


def create_relay_client(config):
    from sse_chat.wsgi import SSEResponse

    provider = config.create_provider()

    def send_request(on_text):
        response = SSEResponse(provider.stream(config.messages))
        _consume_wsgi_response(response, parse_relay_text, on_text)

    return send_request


def create_ai_sdk_relay_client(config):
    from sse_chat.wsgi import SSEResponse

    provider = config.create_provider()

    def send_request(on_text):
        response = SSEResponse(provider.stream(config.messages), format="ai-sdk")
        _consume_wsgi_response(response, parse_ai_sdk_text, on_text)

    return send_request


def create_hub_client(config):
    from sse_chat.wsgi import StreamHub

    provider = config.create_provider()
    hub = StreamHub(retention=1, max_stream_bytes=_MAX_HUB_STREAM_BYTES)

    def send_request(on_text):
        stream_id = hub.start(provider, config.messages)
        _consume_wsgi_response(hub.relay(stream_id), parse_relay_text, on_text)

    return send_request


def create_command_line_client(config):
    import contextlib
    import tempfile

    from sse_chat._cli.main import main

    def send_request(on_text):
        prompt = "\n".join(message["content"] for message in config.messages)
        with tempfile.TemporaryFile("w+", encoding="utf-8") as output_file, contextlib.redirect_stdout(output_file):
            main(["ask", "-m", "openai-compatible/m", "--base-url", config.base_url, prompt])
            output_file.seek(0)
            # The command appends a newline to the response.
            on_text(output_file.read().removesuffix("\n"))

    return send_request


def create_openai_sdk(config):
    """Create an `openai.OpenAI` client for `config.base_url`, with the HTTP client that `config` creates."""
    import openai

    return openai.OpenAI(api_key=API_KEY, base_url=config.base_url, http_client=config.create_httpx_client(openai))


def create_async_openai_sdk(config):
    """Create an `openai.AsyncOpenAI` client for `config.base_url`, with the HTTP client that `config` creates."""
    import openai

    http_client = config.create_httpx_client(openai, "DefaultAsyncHttpxClient")
    return openai.AsyncOpenAI(api_key=API_KEY, base_url=config.base_url, http_client=http_client)


def create_openai_streaming_client(config):
    create_completion = create_openai_sdk(config).chat.completions.create

    def send_request(on_text):
        for chunk in create_completion(model="m", messages=config.messages, stream=True):
            if chunk.choices:
                delta = chunk.choices[0].delta
                text = delta.content or getattr(delta, "reasoning_content", None)
                if text:
                    on_text(text)
                elif delta.tool_calls:
                    on_text(delta.tool_calls[0].function.arguments)

    return send_request


def create_openai_non_streaming_client(config):
    create_completion = create_openai_sdk(config).chat.completions.create

    def send_request(on_text):
        completion = create_completion(model="m", messages=config.messages)
        on_text(completion.choices[0].message.content)

    return send_request


def create_openai_responses_client(config):
    create_response = create_openai_sdk(config).responses.create

    def send_request(on_text):
        for event in create_response(model="m", input=config.messages, stream=True):
            if event.type.endswith(".delta"):
                on_text(event.delta)

    return send_request


def create_anthropic_client(config):
    import anthropic

    base_url = config.base_url.removesuffix("/v1")
    sdk = anthropic.Anthropic(api_key=API_KEY, base_url=base_url, http_client=config.create_httpx_client(anthropic))
    create_message = sdk.messages.create
    field_by_delta_type = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}

    def send_request(on_text):
        for event in create_message(model="m", max_tokens=1000, messages=config.messages, stream=True):
            if event.type == "content_block_delta" and event.delta.type in field_by_delta_type:
                on_text(getattr(event.delta, field_by_delta_type[event.delta.type]))

    return send_request


def create_ollama_client(config):
    import ollama

    sdk = ollama.Client(config.base_url.removesuffix("/v1"), trust_env=False)

    def send_request(on_text):
        for chunk in sdk.chat("m", config.messages, stream=True):
            on_text(chunk.message.content or chunk.message.thinking or "")

    return send_request


def create_google_genai_client(config):
    from google import genai

    http_options = {
        "base_url": config.base_url.removesuffix("v1"),
        "api_version": "v1",
        "client_args": {"trust_env": False},
    }
    sdk = genai.Client(api_key=API_KEY, vertexai=False, http_options=http_options)

    def send_request(on_text):
        for chunk in sdk.models.generate_content_stream(model="m", contents=config.messages[-1]["content"]):
            on_text(chunk.candidates[0].content.parts[0].text)

    return send_request


def create_boto3_client(config):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    import boto3
    from botocore.config import Config

    sdk = boto3.client(
        "bedrock-runtime",
        "us-east-1",
        endpoint_url=config.base_url,
        config=Config(proxies={}),
        aws_access_key_id="benchmark",
        aws_secret_access_key=API_KEY,
    )
    messages = [{"role": message["role"], "content": [{"text": message["content"]}]} for message in config.messages]

    def send_request(on_text):
        for event in sdk.converse_stream(modelId="m", messages=messages)["stream"]:
            if "contentBlockDelta" in event:
                delta = event["contentBlockDelta"]["delta"]
                payload = delta.get("reasoningContent") or delta.get("toolUse") or delta
                on_text(payload.get("text") or payload.get("input") or "")

    return send_request


def import_litellm():
    """Import and return `litellm`, configured to use its bundled price list instead of downloading the list."""
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    import litellm

    litellm.suppress_debug_info = True
    return litellm


def _create_requests_session(config):
    import requests

    session = requests.Session()
    session.trust_env = False
    session.verify = config.ca_file or True
    session.headers.update(_REQUEST_HEADERS)
    session.mount(config.base_url, requests.adapters.HTTPAdapter(pool_maxsize=config.worker_count))
    return session


def create_requests_streaming_client(config):
    session = _create_requests_session(config)

    def send_request(on_text):
        body = config.encode_request_body(is_streaming=True)
        with session.post(f"{config.base_url}/chat/completions", body, stream=True) as response:
            # The parsing is inlined here and in the aiohttp client, so that neither pays for a call per line.
            for line in response.iter_lines(chunk_size=65536):
                if line.startswith(b"data: {"):
                    choices = orjson.loads(line[6:])["choices"]
                    if choices and (text := choices[0]["delta"].get("content")):
                        on_text(text)

    return send_request


def create_requests_non_streaming_client(config):
    session = _create_requests_session(config)

    def send_request(on_text):
        response = session.post(f"{config.base_url}/chat/completions", config.encode_request_body(is_streaming=False))
        on_text(orjson.loads(response.content)["choices"][0]["message"]["content"])

    return send_request


CLIENT_FACTORIES = {
    "stream_chat": create_callback_client,
    "stream": create_text_iterator_client,
    "events": create_event_iterator_client,
    "chat": create_non_streaming_client,
    "router": create_router_client,
    "workflow": create_workflow_client,
    "relay": create_relay_client,
    "ai-sdk": create_ai_sdk_relay_client,
    "hub": create_hub_client,
    "command": create_command_line_client,
    **{
        class_name: partial(create_callback_client, class_name=class_name)
        for class_name in ("Anthropic", "OpenAIResponses", "Ollama", "GeminiNative", "Bedrock")
    },
    "ollama": create_ollama_client,
    "google-genai": create_google_genai_client,
    "boto3": create_boto3_client,
    "openai": create_openai_streaming_client,
    "openai chat": create_openai_non_streaming_client,
    "openai responses": create_openai_responses_client,
    "anthropic": create_anthropic_client,
    "requests": create_requests_streaming_client,
    "requests chat": create_requests_non_streaming_client,
}


def create_stream_starter(client_name, config):
    """Create the client named `client_name` from `config`, and return a function `start_stream(recorder)`.

    That function starts one stream without blocking. Thread pools and connection pools are not warmed up.
    """
    match client_name:
        case "stream_chat":
            return _create_callback_starter(config, RecorderCallback)
        case "blocks = False":
            return _create_callback_starter(config, NonBlockingRecorderCallback)
        case "use_selector=False":
            return _create_callback_starter(replace(config, use_selector=False), NonBlockingRecorderCallback)
        case "aiohttp":
            return _create_aiohttp_starter(config)
        case _:
            return _create_thread_pool_starter(config, CLIENT_FACTORIES[client_name])


def _create_callback_starter(config, callback_class):
    provider = config.create_provider()
    return lambda recorder: provider.stream_chat(config.messages, callback_class(recorder))


def _create_thread_pool_starter(config, create_client):
    send_request = create_client(config)
    thread_pool = ThreadPoolExecutor(config.worker_count)

    def run_stream(recorder):
        try:
            send_request(recorder.record_token)
            recorder.record_end()
        except Exception as error:
            recorder.record_end(repr(error))

    return lambda recorder: thread_pool.submit(run_stream, recorder)


def _create_aiohttp_starter(config):
    import aiohttp
    import uvloop

    async def create_session():
        ssl_setting = ssl.create_default_context(cafile=config.ca_file) if config.ca_file else True
        connector = aiohttp.TCPConnector(limit=0, ssl=ssl_setting)
        return aiohttp.ClientSession(connector=connector, headers=_REQUEST_HEADERS)

    async def run_stream(recorder):
        try:
            body = config.encode_request_body(is_streaming=True)
            async with session.post(f"{config.base_url}/chat/completions", data=body) as response:
                partial_line = b""
                async for data in response.content.iter_any():
                    *lines, partial_line = (partial_line + data).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            choices = orjson.loads(line[6:])["choices"]
                            if choices and (text := choices[0]["delta"].get("content")):
                                recorder.record_token(text)
            recorder.record_end()
        except Exception as error:
            recorder.record_end(repr(error))

    def run_event_loop(retained_session):
        """Run `loop` forever. The reference `retained_session` prevents garbage collection of the open session."""
        loop.run_forever()

    loop = uvloop.new_event_loop()
    session = loop.run_until_complete(create_session())
    threading.Thread(target=run_event_loop, args=(session,), daemon=True).start()
    return lambda recorder: asyncio.run_coroutine_threadsafe(run_stream(recorder), loop)
