"""Deployment of the Flask and Django applications in docs/support-chat.md, on gunicorn and PostgreSQL."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager

from sse_chat.testing import FakeServer, Reply, Tool

from .browser import SSEClient
from .docs import find_code_blocks
from .use_chat import open_use_chat
from .web_servers import deploy_app, list_workers

PAGE_PATH = "docs/support-chat.md"
FILE_NAMES_BY_FRAMEWORK = {"flask": ["support_app.py"], "django": ["settings.py", "models.py", "urls.py", "wsgi.py"]}
FRAMEWORKS = list(FILE_NAMES_BY_FRAMEWORK)

# Each of these sources defines `module`, which contains the tools; `application`; and the route /login.
_FLASK_HOOKS_SOURCE = """
import random
import support_app as module
from support_app import Order, app as application, db, session

@application.get("/login")
def log_in():
    session["user_id"] = random.randrange(1 << 30)
    order = Order(user_id=session["user_id"], status="delivered")
    db.session.add(order)
    db.session.commit()
    return {"order_id": order.id, "headers": {}}
"""
_DJANGO_HOOKS_SOURCE = """
import uuid
from shop.wsgi import application
from django.contrib.auth import login, models
from django.http import JsonResponse
from django.middleware.csrf import get_token
from shop import urls as module

def log_in(request):
    login(request, models.User.objects.create(username=uuid.uuid4().hex))
    order = module.Order.objects.create(user=request.user, status="delivered")
    return JsonResponse({"order_id": order.id, "headers": {"X-CSRFToken": get_token(request)}})

module.urlpatterns.append(module.path("login", log_in))
"""
_COMMON_HOOKS_SOURCE = """
import functools, os, pathlib, time

def instrument_tool(tool):
    @functools.wraps(tool)
    def run_tool(user_id, order_id):
        with open(f"calls-{order_id}", "a") as call_log:
            print(tool.__name__, file=call_log)
        while os.path.exists(f"blocked-{tool.__name__}-{order_id}"):
            time.sleep(0.01)
        return tool(user_id, order_id)

    return run_tool

module.get_order_status = instrument_tool(module.get_order_status)
module.refund_order = instrument_tool(module.refund_order)

def occupy_worker(environ, start_response):
    start_response("200 OK", [("X-Worker-Pid", str(os.getpid()))])
    yield b"."
    environ["wsgi.input"].read(1)  # blocks until the client disconnects

def app(environ, start_response):
    if environ["PATH_INFO"] == "/occupy":
        return occupy_worker(environ, start_response)
    if environ["PATH_INFO"] == "/page":
        start_response("200 OK", [("Content-Type", "text/html; charset=utf-8")])
        return [pathlib.Path("page.html").read_bytes()]
    return application(environ, start_response)
"""
_FLASK_SETUP_SOURCE = "from support_app import app, db; app.app_context().push(); db.create_all()"
_DJANGO_SETUP_SOURCE = """
import shop.wsgi
from django.core.management import call_command
call_command("makemigrations", "shop")
call_command("migrate")
"""
_REDIS_IMPORTS_SOURCE = "from sse_chat.redis import RedisStore\nfrom sse_chat.wsgi import StreamHub\n"


def load_documented_files(framework):
    """Return the documented source of the application for `framework`, by file name."""
    blocks = {block.partition("\n")[0]: block for block in find_code_blocks(PAGE_PATH, "python")}
    return {file_name: blocks[f"# {file_name}"] for file_name in FILE_NAMES_BY_FRAMEWORK[framework]}


class SupportProject:
    """The files and the new database of the application for `framework`, in `directory` and on `postgres_server`.

    The FakeServer `upstream` is its model. If `redis_url` is set, the Flask application uses a `RedisStore`.
    """

    def __init__(self, framework, directory, postgres_server, upstream, redis_url=None):
        self.directory = directory
        self.upstream = upstream
        database_name = f"shop_{uuid.uuid4().hex}"
        with postgres_server.open_connection() as connection:
            connection.execute(f"CREATE DATABASE {database_name}")
        self._environment = {
            "DATABASE_URL": f"{postgres_server.sqlalchemy_url.rpartition('/')[0]}/{database_name}",
            "MODEL": "openai-compatible/m",
            "BASE_URL": upstream.url,
            "SECRET_KEY": "test",
        }
        if framework == "flask":
            self._create_flask_project(redis_url)
        else:
            self._create_django_project({**postgres_server.django_settings, "NAME": database_name})

    def _create_flask_project(self, redis_url):
        (source,) = load_documented_files("flask").values()
        if redis_url:
            hub_argument = f"hub=StreamHub(RedisStore({redis_url!r}), grace=None)"
            source = _REDIS_IMPORTS_SOURCE + source.replace("system=", f"{hub_argument}, system=")
        (self.directory / "support_app.py").write_text(source)
        self._run_python("-c", _FLASK_SETUP_SOURCE)
        self._app_source = _FLASK_HOOKS_SOURCE + _COMMON_HOOKS_SOURCE

    def _create_django_project(self, database_settings):
        self._run_python("-m", "django", "startproject", "shop", ".")
        sources = load_documented_files("django")
        sources["settings.py"] += f"DATABASES = {{'default': {database_settings!r}}}\n"
        for file_name, source in sources.items():
            with (self.directory / "shop" / file_name).open("a") as file:
                file.write(source)
        self._run_python("-c", _DJANGO_SETUP_SOURCE)
        self._app_source = _DJANGO_HOOKS_SOURCE + _COMMON_HOOKS_SOURCE

    def _run_python(self, *arguments):
        environment = {**os.environ, **self._environment}
        subprocess.run([sys.executable, *arguments], cwd=self.directory, env=environment, check=True)

    @contextmanager
    def run_server(self, worker_count, extra_options=""):
        """Run gunicorn with `worker_count` synchronous workers and `extra_options`, and yield a SupportServer."""
        options = f"--workers {worker_count} {extra_options}"
        deployment = deploy_app(self.directory, self._app_source, self.upstream, options=options, **self._environment)
        with deployment as (port, master):
            yield SupportServer(self, port, master, worker_count)


class ScriptedModel(FakeServer):
    """A FakeServer with one list of replies for each conversation, which it identifies by the first question."""

    def __init__(self):
        self.replies_by_question = {}
        super().__init__(lambda request: self.replies_by_question[_get_first_question(request)].pop(0))

    def list_requests(self, first_question):
        return [request for request in self.requests if _get_first_question(request) == first_question]


def _get_first_question(request):
    return request.json["messages"][1]["content"]


class SupportServer:
    """The gunicorn process `master` of `project`, which listens on `port` and has `worker_count` workers."""

    def __init__(self, project, port, master, worker_count):
        self.project = project
        self.port = port
        self.master = master
        self._worker_count = worker_count

    @contextmanager
    def route_to_worker(self, worker_index):
        """Occupy the request threads of all workers except the one at `worker_index`, and yield its psutil.Process."""
        with ExitStack() as exit_stack:
            responses_by_pid = {}
            for _ in range(self._worker_count):
                request = SSEClient(self.port).send_request("POST", "/occupy", headers={"Content-Length": "1"})
                response = exit_stack.enter_context(request)
                responses_by_pid[int(response.getheader("X-Worker-Pid"))] = response
            worker = sorted(list_workers(self.master), key=lambda worker: worker.pid)[worker_index]
            responses_by_pid[worker.pid].close()
            yield worker


class Customer:
    """A new user of `server`, with one delivered order and one conversation, which starts with `question`."""

    def __init__(self, server):
        self.server = server
        with SSEClient(server.port).send_request("GET", "/login") as response:
            login = json.loads(response.read())
            cookies = [header.partition(";")[0] for header in response.headers.get_all("Set-Cookie")]
        self.order_id = login["order_id"]
        self.cookies = dict(cookie.split("=", 1) for cookie in cookies)
        self.csrf_headers = login["headers"]
        self._headers = {**self.csrf_headers, "Cookie": "; ".join(cookies)}
        self.question = f"Refund order {self.order_id}."
        self.lookup_call = Tool("get_order_status", {"order_id": self.order_id}, id="lookup_1")
        self.refund_call = Tool("refund_order", {"order_id": self.order_id}, id="refund_1")
        self.refund_block_file = server.project.directory / f"blocked-refund_order-{self.order_id}"

    def set_model_replies(self, *replies):
        self.server.project.upstream.replies_by_question[self.question] = [
            Reply(reply) if isinstance(reply, str) else reply for reply in replies
        ]

    def list_model_requests(self):
        return self.server.project.upstream.list_requests(self.question)

    def list_tool_results(self):
        """Return the content of each tool message in the conversation's last request to the model."""
        messages = self.list_model_requests()[-1].json["messages"]
        return [message["content"] for message in messages if message["role"] == "tool"]

    def list_started_tools(self):
        """Return the name of the tool of each call that has started for this customer's order."""
        call_log = self.server.project.directory / f"calls-{self.order_id}"
        return call_log.read_text().split() if call_log.exists() else []

    def send_request(self, method, path, body=None):
        """Send `body` to `path` under /api/chat, and return the status and the complete text of the response."""
        with SSEClient(self.server.port).send_request(method, f"/api/chat{path}", body, self._headers) as response:
            return response.status, response.read().decode()

    def fetch_messages(self):
        status, text = self.send_request("GET", "/chat-1/messages")
        assert status == 200, text
        return json.loads(text)

    def fetch_status(self):
        return self.fetch_messages()[-1]["metadata"]["status"]

    def stop_response(self):
        """Post a stop request, and return whether a response was running."""
        return json.loads(self.send_request("POST", "/chat-1/stop")[1])["stopped"]

    def open_chat(self, messages=None):
        """Return a context manager for a UseChatClient with `messages`, by default the stored messages."""
        api_url = f"http://127.0.0.1:{self.server.port}/api/chat"
        messages = self.fetch_messages() if messages is None else messages
        return open_use_chat(7, api_url, headers=self._headers, messages=messages)
