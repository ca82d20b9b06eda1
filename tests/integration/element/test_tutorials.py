"""Tests that follow each tutorial, from an empty directory to an approved tool call."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from sse_chat.testing import Reply, Tool

from ...support.docs import find_code_blocks
from ...support.network import find_free_port
from ...support.programs import run_server_process

APPENDED_FILE_NAMES = ("mysite/settings.py", "mysite/wsgi.py")
OPTIONAL_PACKAGES = {"django", "flask", "mcp", "pydantic", "redis", "sqlalchemy"}
"""The packages that an extra of the same name installs."""
PASSWORD = "tutorial-password"


class Tutorial:
    """The project of the tutorial `page` in `directory`, whose model is the FakeServer `upstream`."""

    def __init__(self, page, directory, upstream):
        self._page = page
        self._directory = directory
        self._environment = {
            "MODEL": "openai-compatible/m",
            "BASE_URL": upstream.url,
            "SECRET_KEY": "test",
            "DJANGO_SUPERUSER_PASSWORD": PASSWORD,
        }
        self.port = find_free_port()
        self._hide_uninstalled_packages()

    def _hide_uninstalled_packages(self):
        """Make the child processes fail to import each optional package that the tutorial does not install."""
        extras = re.search(r"sse-chat\[(.*?)\]", find_code_blocks(self._page, "sh")[0])[1].split(",")
        hidden_modules = dict.fromkeys(OPTIONAL_PACKAGES - set(extras))
        (self._directory / "sitecustomize.py").write_text(f"import sys; sys.modules.update({hidden_modules})")
        self._environment["PYTHONPATH"] = str(self._directory)

    def write_files(self, block_slice):
        """Save the Python blocks in `block_slice` to the files that their first lines name."""
        for block in find_code_blocks(self._page, "python")[block_slice]:
            file_name = re.match(r"# (\S+)", block)[1]
            with open(self._directory / file_name, "a" if file_name in APPENDED_FILE_NAMES else "w") as file:
                file.write(block)

    def write_template(self, directory_name):
        (self._directory / directory_name).mkdir()
        (html,) = find_code_blocks(self._page, "html")
        (self._directory / directory_name / "chat.html").write_text(html)

    def run_python(self, arguments):
        command = [sys.executable, *arguments.split()]
        subprocess.run(command, cwd=self._directory, env=os.environ | self._environment, check=True)

    @contextmanager
    def run_server(self, arguments):
        command = [sys.executable, *arguments.format(port=self.port).split()]
        with run_server_process(command, self.port, self._environment, cwd=self._directory):
            yield f"http://127.0.0.1:{self.port}/"


@pytest.fixture
def upstream(serve):
    return serve(
        "Hello",
        Reply(Tool("add_task", {"title": "Buy milk"})),
        Reply(Tool("list_tasks", {})),
        "Added it",
        Reply(Tool("delete_task", {"title": "Buy milk"})),
        "Deleted it",
    )


def add_and_delete_task(chat, upstream):
    chat.page.reload()
    expect(chat.text).to_have_text("Hello")
    chat.ask_question("Add a task to buy milk")
    assert upstream.requests[-1].json["messages"][-1]["content"] == '["Buy milk"]'
    chat.ask_question("Delete that task")
    chat.get_button("Approve").click()
    expect(chat.text).to_have_text("Deleted it")
    assert upstream.requests[-1].json["messages"][-1]["content"] == "Deleted."


def test_flask_tutorial_gives_working_assistant(tmp_path, upstream, open_url):
    tutorial = Tutorial("docs/tutorial-flask.md", tmp_path, upstream)
    tutorial.write_files(slice(2))
    tutorial.write_template("templates")
    with tutorial.run_server("-m flask run --port {port}") as url:
        chat = open_url(url)
        chat.ask_question("Hi")
    tutorial.write_files(slice(2, None))
    tutorial.run_python("-m flask create-tables")
    with tutorial.run_server("-m gunicorn app:app --workers 2 --bind 127.0.0.1:{port}"):
        add_and_delete_task(chat, upstream)


def test_django_tutorial_gives_working_assistant(tmp_path, upstream, open_url):
    tutorial = Tutorial("docs/tutorial-django.md", tmp_path, upstream)
    tutorial.run_python("-m django startproject mysite .")
    tutorial.run_python("manage.py startapp tasks")
    tutorial.write_files(slice(3))
    tutorial.write_template("tasks/templates")
    tutorial.run_python("manage.py migrate")
    tutorial.run_python("manage.py createsuperuser --noinput --username ada --email ada@example.com")
    with tutorial.run_server("manage.py runserver --noreload {port}") as url:
        chat = open_url(url)
        chat.page.get_by_label("Username").fill("ada")
        chat.page.locator("input[type=password]").fill(PASSWORD)
        chat.page.keyboard.press("Enter")
        chat.ask_question("Hi")
    tutorial.write_files(slice(3, None))
    tutorial.run_python("manage.py makemigrations tasks")
    tutorial.run_python("manage.py migrate")
    with tutorial.run_server("-m gunicorn mysite.wsgi --workers 2 --bind 127.0.0.1:{port}"):
        add_and_delete_task(chat, upstream)
