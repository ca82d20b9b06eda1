"""Helpers that run a WSGI application on a real web server, optionally behind nginx."""

import shlex
import sys
import tempfile
import textwrap
import threading
from contextlib import contextmanager, suppress

import psutil
from werkzeug.serving import make_server

from .calls import wait_until
from .docs import find_code_blocks
from .network import find_free_port
from .programs import find_program, run_server_process

_GUNICORN_COMMAND = "-m gunicorn app:app --bind 127.0.0.1:{port}"
_UWSGI_COMMAND = (
    "uwsgi --module app:app --master --virtualenv {prefix}"
    " --hook-master-start 'unix_signal:15 gracefully_kill_them_all'"
)
# Command templates by server name. A template that does not start with "uwsgi" holds arguments for the interpreter.
SERVERS = {
    "sync": _GUNICORN_COMMAND,
    "gthread": f"{_GUNICORN_COMMAND} --threads 2 --preload",
    "gevent": f"{_GUNICORN_COMMAND} --worker-class gevent",
    "gevent with preload": f"{_GUNICORN_COMMAND} --worker-class gevent --preload",
    "uwsgi": f"{_UWSGI_COMMAND} --http-socket 127.0.0.1:{{port}}",
    "uwsgi protocol": f"{_UWSGI_COMMAND} --socket 127.0.0.1:{{port}} --threads 2",
    "werkzeug": "-m flask --app app run --port {port} --without-threads",
    "waitress": "-m waitress --listen 127.0.0.1:{port} --threads 8 app:app",
}
_SINGLE_PROCESS_SERVERS = ("werkzeug", "waitress")
_NGINX_CONFIG_TEMPLATE = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
  access_log off; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  upstream app { server 127.0.0.1:%d; %s }
  server { listen 127.0.0.1:%d; location / { %s } }
}"""
# Each value holds the directives for the `upstream` block and for the `location` block.
_NGINX_DIRECTIVES_BY_MODE = {
    "plain": ("", "proxy_pass http://app; proxy_set_header Host $host;"),
    "keep-alive": (
        "keepalive 8;",
        "proxy_pass http://app; proxy_set_header Host $host; proxy_http_version 1.1; proxy_set_header Connection '';",
    ),
    "uwsgi": ("", "uwsgi_pass app; include /etc/nginx/uwsgi_params;"),
}


def load_documented_app(framework):
    """Return the source of the example application for `framework` ("flask" or "django") in docs/web-services.md."""
    code_blocks = find_code_blocks("docs/web-services.md", "python")
    (source,) = [block for block in code_blocks if block.startswith(f"# {framework}_app.py")]
    return source


def list_workers(master):
    """Return a psutil.Process for each child of the process `master`, except zombies."""
    workers = []
    for child in psutil.Process(master.pid).children():
        with suppress(psutil.NoSuchProcess):
            if child.status() != psutil.STATUS_ZOMBIE:
                workers.append(child)
    return workers


def _build_server_command(server, options, port):
    """Return the argument list that runs `server` (a key of `SERVERS`) on `port`, with the additional `options`."""
    arguments = shlex.split(f"{SERVERS[server]} {options}".format(port=port, prefix=sys.prefix))
    if arguments[0] == "uwsgi":
        return [find_program("uwsgi"), *arguments[1:]]
    return [sys.executable, *arguments]


@contextmanager
def _run_nginx(directory, mode, app_port):
    """Run nginx in `directory` as a reverse proxy for `app_port`, and yield the port on which nginx listens.

    `mode` is a key of `_NGINX_DIRECTIVES_BY_MODE`.
    """
    nginx_port = find_free_port()
    upstream_directives, location_directives = _NGINX_DIRECTIVES_BY_MODE[mode]
    config = _NGINX_CONFIG_TEMPLATE % (app_port, upstream_directives, nginx_port, location_directives)
    (directory / "nginx.conf").write_text(config)
    with run_server_process([find_program("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr"], nginx_port):
        yield nginx_port


@contextmanager
def deploy_app(directory, source, upstream, server="sync", options="", nginx=None, **environment):
    """Run the WSGI application `source` on `server`, and yield the port for clients and the server's Popen object.

    The `temporary_directory` attribute of the Popen object is the server's TMPDIR, which is a new directory unless
    `environment` sets TMPDIR.

    Args:
        directory: The working directory and HOME of the server.
        source: The source code to write to app.py, unless that file exists.
        upstream: The FakeServer whose URL the application reads from BASE_URL.
        server: A key of `SERVERS`.
        options: Additional command-line options for the server.
        nginx: "plain", "keep-alive" or "uwsgi" to run nginx as a reverse proxy, or None for direct connections.
        **environment: Additional environment variables for the server.
    """
    app_path = directory / "app.py"
    if not app_path.exists():  # another server that is starting may be reading an existing file
        app_path.write_text(textwrap.dedent(source))
    port = find_free_port()
    command = _build_server_command(server, options, port)
    with tempfile.TemporaryDirectory() as default_temporary_directory:
        server_environment = {
            "MODEL": "openai-compatible/m",
            "BASE_URL": upstream.url,
            "SECRET_KEY": "test",
            "HOME": str(directory),
            "TMPDIR": default_temporary_directory,
            **environment,
        }
        with run_server_process(command, port, server_environment, cwd=directory) as process:
            process.temporary_directory = server_environment["TMPDIR"]
            if server not in _SINGLE_PROCESS_SERVERS:
                wait_until(lambda: list_workers(process))
            if nginx:
                with _run_nginx(directory, nginx, port) as nginx_port:
                    yield nginx_port, process
            else:
                yield port, process


@contextmanager
def run_threaded_server(application):
    """Serve the WSGI `application` in this process with Werkzeug's server, and yield its loopback origin."""
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
