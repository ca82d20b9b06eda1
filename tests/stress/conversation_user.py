"""A simulated user of one conversation, and the assertions that apply after each of its actions."""

import http.client
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from sse_chat.conversations._branch import is_running
from sse_chat.conversations._messages import decode_message
from sse_chat.conversations._ui_messages import build_ui_message

from ..support.calls import wait_until
from .conversation_app import OWNER
from .worker_faults import RequestRecord

MAX_LOCK_SECONDS = 30
TERMINAL_CHUNK_TYPES = ("finish", "abort", "error")


@dataclass
class Post:
    """A request that can start a run. `approved_call_ids` are the tool calls that `body` approves."""

    action: str
    path: str = "/chat"
    body: dict | None = None
    approved_call_ids: list = field(default_factory=list)


@dataclass
class Exchange:
    """One request and its response. `status` is None if a killed worker sent none, and `chunks` is a stream's data."""

    request: RequestRecord = field(default_factory=RequestRecord)
    status: int | None = None
    body: bytes = b""
    chunks: list = field(default_factory=list)

    @property
    def is_finished(self):
        return bool(self.chunks) and self.chunks[-1]["type"] in TERMINAL_CHUNK_TYPES


class ConversationUser:
    """The user of `conversation_id`, who sends requests with the SSEClient `client`, and reads `store` for assertions.

    Attributes:
        approved_call_ids: The tool calls with an approval that the server did not reject.
        deleted_labels: The labels of the questions that a DELETE may have removed.
        outcomes: "<action> <status>" for each post.
    """

    def __init__(self, seed, conversation_id, client, store, worker_faults):
        self.conversation_id = conversation_id
        self.approved_call_ids = set()
        self.deleted_labels = set()
        self.outcomes = []
        self._rng = random.Random(f"{seed}/{conversation_id}")
        self._client = client
        self._store = store
        self._worker_faults = worker_faults
        self._path = f"/chat/{conversation_id}"
        self._question_numbers = itertools.count()
        self._post_requests = []

    def run_random_action(self, call_index):
        """Send a pseudorandom post, possibly with a concurrent request, and verify the responses against the store."""
        rng = self._rng
        self._worker_faults.inject_scheduled_fault(call_index, rng)
        if rng.random() < 0.9:
            self._wait_until_unlocked()
        messages = json.loads(self._send_until_answered("GET", f"{self._path}/messages", 200).body)
        post = self._choose_post(messages)
        max_chunk_count = rng.randint(1, 5) if rng.random() < 0.15 else None
        tasks = {
            "none": lambda: None,
            "duplicate": partial(self._send_post, post),
            "other post": partial(self._send_post, self._choose_post(messages)),
            "resume": partial(self._send_request, "GET", f"{self._path}/stream", (200, 204)),
            "stop": partial(self._send_request, "POST", f"{self._path}/stop", (200,)),
            "delete": self._delete_conversation,
        }
        (task_name,) = rng.choices(list(tasks), weights=[30, 20, 12, 12, 22, 4])
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self._send_post, post, max_chunk_count)
            time.sleep(rng.choice([0, 0.1, 0.3]) * rng.random())
            other_exchange = tasks[task_name]()
            exchanges = [future.result(), *filter(None, [other_exchange])]

        statuses = [exchange.status for exchange in exchanges]
        # A second continuation is valid if the first one has already failed.
        if task_name == "duplicate" and post.action != "continuation":
            assert statuses != [200, 200], f"a duplicate started a second run: {post}"
        if task_name != "delete":
            may_be_extended = task_name in ("duplicate", "other post") and 409 not in statuses
            for exchange in exchanges:
                if exchange.is_finished:
                    self._verify_stored_response(exchange.chunks, may_be_extended)

    def verify_unlocked(self):
        """Assert that the conversation accepts a new question, and that no message stays "running" after that run.

        The question is repeated if its worker is killed, because only the next run stores the status "interrupted".
        """
        self._wait_until_unlocked()
        while True:
            status = self._send_post(self._build_question_post("last question")).status
            assert status != 409, self.conversation_id
            conversation = self._wait_until_unlocked()
            if status == 200 and not conversation.run_id:
                break
        assert "running" not in [row.status for row in self._store.list_messages(conversation.key)], conversation

    def list_stored_messages(self):
        """Return the decoded messages of all branches, by id."""
        conversation = self._store.get_conversation(OWNER, self.conversation_id)
        return {row.id: decode_message(row) for row in self._store.list_messages(conversation.key)}

    @property
    def _label(self):
        return f"{self.conversation_id}v{len(self.deleted_labels)}"

    def _wait_until_unlocked(self):
        """Wait until no run holds the lease, and return the stored conversation, or None.

        Assert that the lease was released, unless its worker was killed.
        """
        conversation = None

        def is_unlocked():
            nonlocal conversation
            conversation = self._store.get_conversation(OWNER, self.conversation_id)
            if is_running(conversation):
                time.sleep(0.1)  # limits the rate of queries
                return False
            return True

        wait_until(is_unlocked, MAX_LOCK_SECONDS)
        if conversation and conversation.run_id:
            assert any(map(self._worker_faults.was_worker_killed, self._post_requests)), conversation
        return conversation

    def _choose_post(self, messages):
        """Return a pseudorandom Post for a browser that displays the UI messages `messages`."""
        rng = self._rng
        if not messages:
            return self._build_question_post("question")
        last_message = messages[-1]
        pending_parts = [part for part in last_message["parts"] if part.get("state") == "approval-requested"]
        if pending_parts and rng.random() < 0.8:
            return self._build_decision_post(
                last_message, rng.sample(pending_parts, rng.randint(1, len(pending_parts)))
            )
        is_complete = last_message["metadata"]["status"] == "complete"
        if rng.random() < (0.05 if is_complete else 0.5):
            return Post("continuation", f"{self._path}/continue")
        index = rng.randrange(0, len(messages), 2)
        question, response = messages[index : index + 2]
        match rng.choice(["question", "question", "edit", "regeneration"]):
            case "edit":
                return self._build_question_post("edit", question["id"])
            case "regeneration":
                body = self._build_body(question, trigger="regenerate-message", messageId=response["id"])
                return Post("regeneration", body=body)
        return self._build_question_post("question")

    def _build_body(self, message, **fields):
        return {"id": self.conversation_id, "messages": [message], "trigger": "submit-message", **fields}

    def _build_question_post(self, action, edited_id=None):
        number = next(self._question_numbers)
        parts = [{"type": "text", "text": f"Question {number} \0 label:{self._label}"}]
        message = {"id": edited_id or f"question{number}", "role": "user", "parts": parts}
        return Post(action, body=self._build_body(message, messageId=edited_id))

    def _build_decision_post(self, message, pending_parts):
        """Return a Post that approves or denies each of the `pending_parts` of the UI message `message`."""
        decisions = {part["toolCallId"]: self._rng.random() < 0.7 for part in pending_parts}
        parts = [
            {**part, "state": "approval-responded", "approval": {**part["approval"], "approved": decisions[call_id]}}
            if (call_id := part.get("toolCallId")) in decisions
            else part
            for part in message["parts"]
        ]
        body = self._build_body({**message, "parts": parts}, messageId=message["id"])
        approved_call_ids = [call_id for call_id, is_approved in decisions.items() if is_approved]
        return Post("decision", body=body, approved_call_ids=approved_call_ids)

    def _send_post(self, post, max_chunk_count=None):
        exchange = self._send_request("POST", post.path, (200, 409), post.body, max_chunk_count)
        self.outcomes.append(f"{post.action} {exchange.status}")
        if exchange.status != 409:
            self._post_requests.append(exchange.request)
            self.approved_call_ids.update(post.approved_call_ids)
        return exchange

    def _delete_conversation(self):
        self.deleted_labels.add(self._label)
        self._send_until_answered("DELETE", self._path, 204)

    def _send_until_answered(self, method, path, expected_status):
        while (exchange := self._send_request(method, path, (expected_status,))).status is None:
            pass
        return exchange

    def _send_request(self, method, path, expected_statuses, body=None, max_chunk_count=None):
        """Send a request, read up to `max_chunk_count` chunks if the response is a stream, and return an Exchange.

        Assert that the response is complete and has one of `expected_statuses`, unless its worker was killed.
        """
        exchange = Exchange()
        is_complete = False
        with (
            suppress(OSError, http.client.HTTPException),
            self._client.send_request(method, path, body) as response,
        ):
            exchange.request.worker_pid = int(response.getheader("X-Pid"))
            if response.getheader("Content-Type", "").startswith("text/event-stream"):
                exchange.status = response.status
                for event in itertools.islice(response.events, max_chunk_count):
                    if event.data != "[DONE]":
                        exchange.chunks.append(json.loads(event.data))
                is_complete = exchange.is_finished or len(exchange.chunks) == max_chunk_count
            else:
                exchange.body = response.read()
                exchange.status = response.status
                is_complete = True
        assert exchange.status in (*expected_statuses, None), (method, path, exchange)
        assert is_complete or self._worker_faults.was_worker_killed(exchange.request), (method, path, exchange)
        return exchange

    def _verify_stored_response(self, chunks, may_be_extended):
        """Assert that the store has the text, the tool outputs and the status of the finished stream `chunks`.

        The status is not compared if `may_be_extended` is true, because a concurrent post may have changed it.
        """
        if "messageMetadata" not in chunks[0]:  # another worker relayed a run that was killed before its first event
            assert any(map(self._worker_faults.was_worker_killed, self._post_requests)), chunks
            assert [chunk["type"] for chunk in chunks] == ["start", "start-step", "finish-step", "error"], chunks
            return
        status = [chunk["messageMetadata"] for chunk in chunks if "messageMetadata" in chunk][-1]["status"]
        response = self.list_stored_messages()[chunks[0]["messageId"]]
        outputs = {chunk["toolCallId"]: chunk["output"] for chunk in chunks if "output" in chunk}
        results = {message.get("tool_call_id"): message["content"] for message in response.history}
        assert outputs.items() <= results.items(), (chunks, response)
        # If the run's worker is killed, a worker that relays the stream reports this status before it is stored.
        if status == "interrupted" and any(map(self._worker_faults.was_worker_killed, self._post_requests)):
            return
        parts = build_ui_message(response, ("tool_call", "tool_result"))["parts"]
        text = "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")
        assert text in "".join(part["text"] for part in parts if part["type"] == "text"), (chunks, response)
        assert text in "".join(
            message["content"] or "" for message in response.history if message["role"] == "assistant"
        ), (chunks, response)
        stored_outputs = {part["toolCallId"]: part["output"] for part in parts if "output" in part}
        assert outputs.items() <= stored_outputs.items(), (chunks, response)
        assert may_be_extended or response.status == status, (chunks, response)
