"""Tests of the billed usage that `sse-chat ask` reports."""

import json

from sse_chat.testing import Cut, Reply

from ...support.command import build_server_arguments, run_command


def test_ask_after_truncated_response_reports_estimated_usage(serve):
    process = run_command("ask", *build_server_arguments(serve(Reply("word " * 40, Cut()))), "--json", "--stats", "hi")
    output = json.loads(process.stdout)
    assert output["usage"]["completion_tokens"] == 50
    assert output["usage"]["estimated"] is True
    assert output["is_whole"] is False
    assert "about 50 tokens" in process.stderr
