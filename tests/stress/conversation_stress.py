"""Stress test of conversations on gunicorn workers: `python -m tests.stress.conversation_stress --calls 10000`."""

import argparse
import itertools
import json
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from sse_chat.conversations._history import build_history
from sse_chat.conversations._messages import Response
from sse_chat.conversations._responses import UNKNOWN_OUTCOME_TEXT
from sse_chat.sqlalchemy import SQLAlchemyConversationStore
from sse_chat.testing import FakeServer

from ..support.browser import SSEClient
from ..support.postgres import run_postgres
from ..support.protocols import PROTOCOL_PROVIDERS
from ..support.vendor_rules import validate_request_body
from ..support.web_servers import deploy_app
from .conversation_app import APP_SOURCE, OWNER, TOOL_NAMES, RandomModel
from .conversation_user import ConversationUser
from .web_stress import CLIENT_THREAD_COUNT, TIMEOUT_SECONDS, WORKER_COUNT
from .worker_faults import WorkerFaultInjector, assert_no_logged_errors

CALLS_PER_CONVERSATION = 10
MAX_DATABASE_CONNECTIONS = 80
TOOL_DEFINITIONS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}
    for name in TOOL_NAMES
]


def verify_tool_runs(tool_runs, users, responses, killed_pids):
    """Assert that each of `tool_runs` occurred once, had any required approval from `users`, and is in `responses`.

    A tool run is a tuple of the tool's name, the call id and the worker's pid. Its stored result must be the tool's
    own, or UNKNOWN_OUTCOME_TEXT if that pid is in `killed_pids`.
    """
    run_counts = Counter(call_id for _, call_id, _ in tool_runs)
    assert not [call_id for call_id, run_count in run_counts.items() if run_count > 1]
    approved_call_ids = {call_id for user in users for call_id in user.approved_call_ids}
    deleted_labels = {label for user in users for label in user.deleted_labels}
    response_by_call_id = {
        call["id"]: response
        for response in responses
        for message in response.history
        for call in message.get("tool_calls", ())
    }
    for name, call_id, pid in tool_runs:
        assert name != "refund_order" or call_id in approved_call_ids, f"{call_id} ran without approval"
        if call_id.partition("_")[0] in deleted_labels:
            continue
        assert call_id in response_by_call_id, f"{call_id} ran, and is not stored"
        response = response_by_call_id[call_id]
        results = [message["content"] for message in response.history if message.get("tool_call_id") == call_id]
        assert len(results) == 1, (call_id, response)
        is_result_lost = results == [UNKNOWN_OUTCOME_TEXT] and pid in killed_pids
        assert is_result_lost or results[0].endswith(f"result of {call_id}"), (call_id, response)


def iter_histories(messages_by_id):
    """Yield the history that a new question would have on each branch of the conversation `messages_by_id`."""
    parent_ids = {message.parent_id for message in messages_by_id.values()}
    for message_id in messages_by_id.keys() - parent_ids:
        branch = [messages_by_id[message_id]]
        while branch[0].parent_id:
            branch.insert(0, messages_by_id[branch[0].parent_id])
        yield [*build_history(branch), {"role": "user", "content": "Next question"}]


def verify_histories(histories):
    """Assert that the request for each of `histories` satisfies the vendor's rules in each of the six protocols."""
    with FakeServer("ok") as server:
        for provider_class in PROTOCOL_PROVIDERS:
            provider = server.provider(provider_class, "m")
            for history in histories:
                provider.chat(history, tools=TOOL_DEFINITIONS)
                validate_request_body(provider_class, server.requests[-1].json)


def run_stress_test(call_count, seed, database):
    """Run `call_count` user actions on `database` ("sqlite" or "postgresql"), verify them, and return a report dict.

    `seed` determines the pseudorandom actions and faults.
    """
    model = RandomModel(seed)
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(None))
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        database_url = f"sqlite:///{directory}/chat.db"
        if database == "postgresql":
            database_url = stack.enter_context(run_postgres(MAX_DATABASE_CONNECTIONS)).sqlalchemy_url
        store = SQLAlchemyConversationStore(database_url)
        upstream = stack.enter_context(FakeServer(model, record=False))
        options = f"--workers {WORKER_COUNT}"
        port, master = stack.enter_context(
            deploy_app(directory, APP_SOURCE, upstream, options=options, DATABASE_URL=database_url, OWNER=OWNER)
        )
        worker_faults = WorkerFaultInjector(master)
        call_indexes = itertools.count()  # in order of time, so that the worker faults are evenly spaced

        def run_conversation(first_index):
            user = ConversationUser(seed, f"c{first_index}", SSEClient(port), store, worker_faults)
            for _ in range(min(CALLS_PER_CONVERSATION, call_count - first_index)):
                user.run_random_action(next(call_indexes))
            user.verify_unlocked()
            return user

        with ThreadPoolExecutor(CLIENT_THREAD_COUNT) as client_pool:
            users = list(client_pool.map(run_conversation, range(0, call_count, CALLS_PER_CONVERSATION)))
        master.terminate()
        master.wait(TIMEOUT_SECONDS)
        assert_no_logged_errors(master)
        conversations = [user.list_stored_messages() for user in users]
        tool_runs = [json.loads(line) for line in (directory / "journal").read_text().splitlines()]

    assert not model.request_errors, model.request_errors[0]
    responses = [
        message for messages in conversations for message in messages.values() if isinstance(message, Response)
    ]
    verify_tool_runs(tool_runs, users, responses, worker_faults.kill_time_by_pid)
    histories = [history for messages in conversations for history in iter_histories(messages)]
    verify_histories(histories)
    return {
        "calls": next(call_indexes),
        "posts": dict(Counter(outcome for user in users for outcome in user.outcomes).most_common()),
        "stored_statuses": dict(Counter(response.status for response in responses).most_common()),
        "tool_runs": dict(Counter(name for name, _, _ in tool_runs)),
        "histories": len(histories),
        "killed": len(worker_faults.kill_time_by_pid),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    arguments = parser.parse_args()
    print(json.dumps(run_stress_test(arguments.calls, arguments.seed, arguments.database)))
