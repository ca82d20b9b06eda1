"""Implementations of one web service, which relays the model at `$MODEL_URL` on /ask. web_services.py runs them.

The imports are inside the factories, so that the memory of a worker includes only the libraries that it uses.
"""

import json
import os
import threading
from types import ModuleType

from .cpu_load import run_cpu_bound_loop
from .databases import DjangoDatabase, SQLAlchemyDatabase

_MESSAGES = [{"role": "user", "content": "Tell a story."}]


def _check_health():
    return "ok"


def _create_hub():
    """Create a hub on Redis at `$REDIS_URL`, or on the `MachineStore` `$STORE_NAME`, or else on the default store."""
    from sse_chat.wsgi import MachineStore, StreamHub

    if redis_url := os.environ.get("REDIS_URL"):
        from sse_chat.redis import RedisStore

        return StreamHub(RedisStore(redis_url))
    if store_name := os.environ.get("STORE_NAME"):
        return StreamHub(MachineStore(store_name))
    return StreamHub()


def create_sse_chat_app(uses_hub):
    """Create the Flask service. /ask responds through the hub if `uses_hub` is true, and with `SSEResponse` if not."""
    from flask import Flask

    from sse_chat import BusyError
    from sse_chat.providers import OpenAICompatible
    from sse_chat.wsgi import RelayMiddleware, SSEResponse

    app = Flask(__name__)
    provider = OpenAICompatible("m", base_url=os.environ["MODEL_URL"])
    hub = _create_hub()
    app.get("/health")(_check_health)
    app.register_error_handler(BusyError, lambda _: ("busy", 503))

    @app.get("/start")
    def start_stream():
        return hub.start(provider, _MESSAGES)

    @app.get("/watch/<stream_id>")
    def relay_stream(stream_id):
        return hub.relay(stream_id, format="ai-sdk")

    @app.get("/ask")
    def stream_response():
        return relay_stream(start_stream()) if uses_hub else SSEResponse(provider.stream(_MESSAGES))

    @app.get("/busy")
    def start_cpu_bound_thread():
        threading.Thread(target=run_cpu_bound_loop).start()
        return "ok"

    return RelayMiddleware(app)


def _create_conversation_service(database):
    from sse_chat.conversations import ConversationService
    from sse_chat.providers import OpenAICompatible

    return ConversationService(OpenAICompatible("m", base_url=os.environ["MODEL_URL"]), database.store)


def create_flask_conversation_app():
    """Create the Flask service that stores conversations at `$DATABASE_URL`, through SQLAlchemy."""
    from flask import Flask

    from sse_chat.flask import create_blueprint
    from sse_chat.wsgi import RelayMiddleware

    database = SQLAlchemyDatabase(os.environ["DATABASE_URL"])
    app = Flask(__name__)
    app.get("/health")(lambda: str(database.count_held_connections()))
    blueprint = create_blueprint(_create_conversation_service(database), get_owner=lambda _: "user")
    app.register_blueprint(blueprint, url_prefix="/ask")
    return RelayMiddleware(app)


def create_django_conversation_app():
    """Create the Django service that stores conversations in the PostgreSQL database at `$DATABASE_URL`."""
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse
    from django.urls import include, path

    from sse_chat.django import create_urlpatterns
    from sse_chat.wsgi import RelayMiddleware

    urlconf = ModuleType("urls")
    database = DjangoDatabase(os.environ["DATABASE_URL"], ROOT_URLCONF=urlconf, ALLOWED_HOSTS=["localhost"])
    urlconf.urlpatterns = [
        path("health", lambda _: HttpResponse(str(database.count_held_connections()))),
        path("ask", include(create_urlpatterns(_create_conversation_service(database), get_owner=lambda _: "user"))),
    ]
    return RelayMiddleware(get_wsgi_application())


def _create_fastapi_app(generate_events):
    """Create a FastAPI service that responds to /ask with the output of the async generator `generate_events()`."""
    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    app = FastAPI()
    app.get("/health")(_check_health)

    @app.get("/ask")
    async def stream_response():
        return StreamingResponse(generate_events(), media_type="text/event-stream")

    return app


def create_fastapi_aiohttp_app():
    """Create the FastAPI service on aiohttp and orjson, without retries or error handling."""
    from functools import cache

    import aiohttp
    import orjson

    url = f"{os.environ['MODEL_URL']}/chat/completions"

    # The session is created on first use, because it requires a running event loop.
    @cache
    def get_session():
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def generate_events():
        async with get_session().post(url, json={"model": "m", "messages": _MESSAGES, "stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    choices = orjson.loads(line[6:])["choices"]
                    if choices and (text := choices[0]["delta"].get("content")):
                        yield b"event: content\ndata: " + orjson.dumps({"text": text}) + b"\n\n"

    return _create_fastapi_app(generate_events)


def create_fastapi_openai_app():
    """Create the FastAPI service on the openai SDK, without a connection limit."""
    import openai

    limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=None)
    http_client = openai.DefaultAsyncHttpxClient(limits=limits)
    sdk = openai.AsyncOpenAI(api_key="sk-benchmark", base_url=os.environ["MODEL_URL"], http_client=http_client)

    async def generate_events():
        async with await sdk.chat.completions.create(model="m", messages=_MESSAGES, stream=True) as stream:
            async for chunk in stream:
                if chunk.choices and (text := chunk.choices[0].delta.content):
                    yield f"event: content\ndata: {json.dumps({'text': text})}\n\n"

    return _create_fastapi_app(generate_events)
