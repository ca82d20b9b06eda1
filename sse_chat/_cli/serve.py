"""Serve a chat page on the loopback interface."""

import argparse
import socketserver
import sys
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import WSGIEnvironment

from .._types.exceptions import ConfigError
from ..conversations import ConversationService, ConversationStore, MemoryConversationStore
from ..wsgi import MemoryStore, RelayMiddleware, StreamHub
from .error_messages import describe_error
from .model_options import add_model_arguments, build_chat_options, open_client
from .page_app import OWNER, PageApp

_LOOPBACK_ADDRESS = "127.0.0.1"
_DEFAULT_PORT = 8765


class _ThreadingWsgiServer(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 64


class _RequestHandler(WSGIRequestHandler):
    disable_nagle_algorithm = True
    timeout = 60  # seconds

    def get_environ(self) -> WSGIEnvironment:
        """Return the WSGI environ, with the client socket under the key "sse_chat.socket" for RelayMiddleware."""
        return {**super().get_environ(), "sse_chat.socket": self.connection}

    def log_message(self, format: str, *args: object) -> None:
        """Discard the log message given by `format` and `args`, so that the terminal shows only failures."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=int, default=_DEFAULT_PORT, help="the TCP port; 0 selects a free port (default: %(default)s)"
    )
    parser.add_argument(
        "--database",
        metavar="URL",
        help="store the conversations in a database, such as sqlite:///chat.db (default: in memory, until exit)",
    )
    add_model_arguments(parser)


def run_command(arguments: argparse.Namespace) -> int:
    """Serve the chat page on `arguments.port`, for the client that `arguments` selects, until interrupted."""
    options = build_chat_options(arguments)
    store = _open_store(arguments.database)
    with open_client(arguments) as client, _create_server(arguments.port) as server:
        hub = StreamHub(MemoryStore(), grace=None, drain=0)
        service = ConversationService(client, store, hub, describe_error=describe_error, **options)
        server.set_app(RelayMiddleware(PageApp(service)))
        url = f"http://{_LOOPBACK_ADDRESS}:{server.server_port}/"
        print(f"Chat at {url} (press Ctrl-C to stop)", file=sys.stderr, flush=True)
        server.serve_forever()
    return 0


def _create_server(port: int) -> _ThreadingWsgiServer:
    try:
        return _ThreadingWsgiServer((_LOOPBACK_ADDRESS, port), _RequestHandler)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on port {port} ({error}); select another port with --port") from None


def _open_store(database_url: str | None) -> ConversationStore:
    """Return the store at `database_url`, or a memory store. Raises ConfigError if the database cannot be used."""
    if database_url is None:
        return MemoryConversationStore()
    try:
        from ..sqlalchemy import SQLAlchemyConversationStore
    except ModuleNotFoundError:
        raise ConfigError("--database requires the extra sse-chat[sqlalchemy]") from None
    try:
        store = SQLAlchemyConversationStore(database_url)
        store.list_conversations(OWNER, None, 1)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"cannot use --database: {cause}") from None
    return store
