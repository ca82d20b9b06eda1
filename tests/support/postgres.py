"""A real PostgreSQL server on a free loopback port, with a temporary data directory."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from .calls import TEST_TIMEOUT, wait_until
from .network import find_free_port
from .programs import run_server_process, skip_or_fail_test


class PostgresServer:
    """Connection settings for the server on `port`, as the superuser `postgres`, which requires no password."""

    def __init__(self, port):
        self.port = port
        self.sqlalchemy_url = f"postgresql+psycopg://postgres@127.0.0.1:{port}/postgres"
        self.django_settings = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": "postgres",
            "USER": "postgres",
            "HOST": "127.0.0.1",
            "PORT": port,
        }

    def open_connection(self):
        """Return a new psycopg connection in autocommit mode."""
        import psycopg

        return psycopg.connect(host="127.0.0.1", port=self.port, user="postgres", autocommit=True)

    def terminate_connections(self):
        """Close every client's connection from the server's side, as a restart does."""
        with self.open_connection() as connection:
            connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )
        wait_until(lambda: not self.list_connection_states())

    def list_connection_states(self):
        """Return the state of each client's connection, such as "idle" or "idle in transaction"."""
        with self.open_connection() as connection:
            query = (
                "SELECT state FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )
            return [state for (state,) in connection.execute(query)]

    def is_ready(self):
        """Return whether the server accepts connections."""
        import psycopg

        try:
            self.open_connection().close()
        except psycopg.OperationalError:
            return False
        return True


def find_binary_directory():
    """Return the directory that contains `initdb`. Skip or fail the test if PostgreSQL is not installed."""
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    initdb_path = debian_paths[0] if debian_paths else shutil.which("initdb")
    if not initdb_path:
        skip_or_fail_test("PostgreSQL is not installed")
    return Path(initdb_path).resolve().parent


@contextmanager
def run_postgres(max_connections=20):
    """Run PostgreSQL with a limit of `max_connections` connections, and yield a PostgresServer.

    PostgreSQL cannot run as root, so it runs as the user `nobody` if the current user is root.
    """
    binary_directory = find_binary_directory()
    with tempfile.TemporaryDirectory() as data_directory:
        process_options = {"cwd": "/"}
        if os.geteuid() == 0:
            shutil.chown(data_directory, "nobody")
            process_options["user"] = "nobody"
        initdb_options = ["--username=postgres", "--auth=trust", "--no-sync", "--no-locale", "--encoding=UTF8"]
        initdb_command = [binary_directory / "initdb", "-D", data_directory, *initdb_options]
        subprocess.run(initdb_command, check=True, stdout=subprocess.DEVNULL, **process_options)
        server = PostgresServer(find_free_port())
        settings = {
            "port": server.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "max_connections": max_connections,
            "fsync": "off",
        }
        command = [binary_directory / "postgres", "-D", data_directory]
        command += [f"--{name}={value}" for name, value in settings.items()]
        with run_server_process(command, server.port, **process_options) as process:
            try:
                wait_until(server.is_ready)
                yield server
            finally:
                process.send_signal(signal.SIGQUIT)  # unlike SIGKILL, SIGQUIT frees the shared memory
                process.wait(TEST_TIMEOUT)


@pytest.fixture(scope="module")
def postgres_server():
    """Provide a running PostgresServer that the tests of one module share."""
    with run_postgres() as server:
        yield server
