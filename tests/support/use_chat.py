"""A client that runs the real `ai` package in a Node.js subprocess, through tests/integration/use_chat/chat.js."""

import json
import subprocess
from contextlib import contextmanager

from .programs import ROOT, find_program, skip_or_fail_test

PACKAGE_DIRECTORY = ROOT / "tests/integration/use_chat"
MAJOR_VERSIONS = [5, 6, 7]
_SUMMARY_FIELDS = ("text", "data", "url", "errorText", "output", "state")


class UseChatClient:
    """A connection to chat.js, which reads one JSON command per line and prints one JSON state per line."""

    def __init__(self, process):
        self._process = process
        self._command_count = 0

    def _send_command(self, command):
        self._command_count += 1
        print(json.dumps(command), file=self._process.stdin, flush=True)

    def send_message(self, text):
        """Send `text` as a user message without waiting for the response, and return `self`."""
        self._send_command(text)
        return self

    def respond_to_approval(self, approval_id, is_approved):
        """Answer the approval request `approval_id` without waiting for the response, and return `self`."""
        self._send_command({"id": approval_id, "approved": is_approved})
        return self

    def resume_stream(self):
        """Reconnect to the running stream without waiting for the response, and return `self`."""
        self._send_command(None)
        return self

    def wait_for_state(self, predicate):
        """Return the first unread state that satisfies `predicate`."""
        states = map(json.loads, self._process.stdout)
        return next(filter(predicate, states))

    def wait_for_text(self, text):
        """Return the first unread state whose last message, encoded as JSON, contains `text`."""
        return self.wait_for_state(lambda state: text in json.dumps(state["messages"][-1]))

    def wait_until_finished(self):
        """Return the first unread state in which every command has finished."""
        return self.wait_for_state(lambda state: state["finishedCommandCount"] == self._command_count)


@contextmanager
def open_use_chat(major_version, api_url, chat_id="chat-1", headers=None, messages=(), page_script=None):
    """Start chat.js with `major_version` of the `ai` package, and yield a UseChatClient.

    The chat `chat_id` sends its requests to `api_url` with `headers`. `messages` is the initial history. `page_script`
    is optional JavaScript that calls `useChat` and `useEffect`.
    """
    node_path = find_program("node")
    if not (PACKAGE_DIRECTORY / "node_modules").exists():
        skip_or_fail_test("the ai package is not installed: run npm install --prefix tests/integration/use_chat")
    settings = {
        "apiUrl": api_url,
        "chatId": chat_id,
        "headers": headers or {},
        "messages": messages,
        "pageScript": page_script,
    }
    command = [node_path, PACKAGE_DIRECTORY / "chat.js", str(major_version), json.dumps(settings)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield UseChatClient(process)
        finally:
            process.kill()


def summarize_parts(state):
    """Return a `(type, value)` pair for each part of the last message in `state`, except `step-start` parts.

    The value is that of the first field in `_SUMMARY_FIELDS` that the part has.
    """
    parts = [part for part in state["messages"][-1]["parts"] if part["type"] != "step-start"]
    return [(part["type"], next(part[field] for field in _SUMMARY_FIELDS if field in part)) for part in parts]
