"""`ConversationService`, which connects a store, a hub and a client."""

import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from typing import Unpack
from uuid import UUID

from .._client.client import ChatClient
from .._concurrency.per_process import PerProcess
from .._types.exceptions import ChatError, ConfigError, UnknownStreamError
from .._types.output import Json
from .._types.request import ChatOptions, build_request
from .._types.usage import Usage
from .._types.validation import check_count, check_type
from .._workflows.workflow import Workflow
from ..wsgi._events import encode_event
from ..wsgi._formats import DEFAULT_VISIBLE_EVENTS, VisibleEvents, parse_visible_events
from ..wsgi._hub import StreamHub
from ..wsgi._producer import ProducerHooks
from ..wsgi._response import SSEResponse
from ..wsgi._start_event import encode_start_event
from ._branch import Branch, get_unix_microseconds, load_branch
from ._checkpointer import Checkpointer
from ._errors import RequestRejected, access_store
from ._leases import acquire_lease, check_lease_is_free
from ._plans import RunPlan, plan_continuation, plan_post
from ._posts import parse_post
from ._responder import Responder
from ._run import ConversationRun
from ._store import ConversationStore, ListPosition, StoredConversation
from ._ui_messages import build_metadata, build_ui_message

type Owner = str | int | UUID

_MAX_OWNER_LENGTH = 255
_MICROSECONDS_PER_SECOND = 1_000_000
_STREAM_START_MICROSECONDS = 2_000_000
"""The time after a run has acquired its lease during which its stream may not be in the hub yet."""
_STREAM_POLL_INTERVAL = 0.02
_CURSOR_PATTERN = re.compile("([0-9]{1,18})-([0-9a-f]{32})")


@dataclass(frozen=True, slots=True)
class ConversationContext:
    """The argument of the functions that create the client and the options for one run.

    Attributes:
        owner: The id that `get_owner` returned.
        conversation_id: The id that the browser chose. It is unique only for one owner.
    """

    owner: Owner
    conversation_id: str


class ConversationService:
    """The server side of a chat with stored conversations, independent of any web framework.

    Serve it with `sse_chat.flask.create_blueprint` or `sse_chat.django.create_urlpatterns`, which call the methods.
    An instance is thread-safe, and may be created before a fork. Each method raises NetworkError if the store or the
    hub is unavailable, and ConfigError if `owner` is not a printable `str`, `int` or `UUID` of up to 255 characters.

    Args:
        client: A provider, a router or a workflow; or a function that takes a `ConversationContext` and returns one.
            The function runs on the request thread before anything is stored, and may raise `RequestRejected`.
        store: The store of the conversations.
        hub: The hub of the running responses. The default serves the workers of one machine, and lets a response
            finish when its browser has left. For several machines, pass a hub with a `RedisStore`.
        show: The optional events that a browser receives, live and after a reload: any of "thinking", "tool_call" and
            "tool_result". The default is the first two.
        file_hosts: The hosts that the URL of a posted file may name, as for `from_ui_messages`.
        trusted_origins: Other origins, such as "https://app.example.com", whose pages may post.
        describe_error: A function that takes the error of a failed run, and returns a text for the user, or None. The
            text is stored, and sent as `metadata.lastRun.errorText`. By default, a browser receives only the name of
            the error's class, because a vendor's message may contain private data.
        get_options: A function that takes a `ConversationContext`, and returns a dict of options for one run, such as
            a `system` message with the user's name. They override `options`. It is called like a `client` function.
        **options: The options of each call, such as `system`. `tenant` defaults to the owner.

    Attributes:
        trusted_origins: The `trusted_origins` argument.

    Raises:
        ConfigError: An argument is invalid.
    """

    def __init__(
        self,
        client: ChatClient | Callable[[ConversationContext], ChatClient],
        store: ConversationStore,
        hub: StreamHub | None = None,
        show: VisibleEvents = DEFAULT_VISIBLE_EVENTS,
        *,
        file_hosts: Collection[str] | None = None,
        trusted_origins: Collection[str] = (),
        describe_error: Callable[[ChatError], str | None] | None = None,
        get_options: Callable[[ConversationContext], ChatOptions] | None = None,
        **options: Unpack[ChatOptions],
    ) -> None:
        if not isinstance(client, ChatClient) and not callable(client):
            raise ConfigError("client must be a provider, a Router, a Workflow or a function that returns one")
        check_type("store", store, ConversationStore, "a ConversationStore, such as MemoryConversationStore()")
        if hub is not None:
            check_type("hub", hub, StreamHub, "a StreamHub")
        for name, value in (("file_hosts", file_hosts or ()), ("trusted_origins", trusted_origins)):
            check_type(name, value, (list, tuple, set, frozenset), "a list of strings")
        if describe_error is not None and not callable(describe_error):
            raise ConfigError("describe_error must be a function that takes a ChatError")
        if get_options is not None and not callable(get_options):
            raise ConfigError("get_options must be a function that takes a ConversationContext")
        self._client = client
        self._store = store
        self._hub = StreamHub(grace=None) if hub is None else hub
        self._visible_events = parse_visible_events(show)
        self._file_hosts = file_hosts
        self.trusted_origins = frozenset(origin.strip().lower().rstrip("/") for origin in trusted_origins)
        self._describe_error = describe_error
        self._get_options = get_options
        self._options = _check_options(options)
        self._checkpointer = PerProcess(Checkpointer)

    def post_message(self, owner: Owner, body: bytes) -> SSEResponse:
        """Store the question, edit, regeneration, approval or tool output in `body`, and start a run.

        Args:
            owner: The user's id.
            body: The JSON that `useChat` posts.

        Returns:
            The UI message stream of the run.

        Raises:
            RequestRejected: `body` is invalid or repeated, a run is in progress, or the application refused the run.
            BusyError: The run could not start. Its response is stored as failed.
        """
        conversation_id, post = parse_post(body, self._file_hosts)
        return self._start_run(ConversationContext(owner, conversation_id), partial(plan_post, post))

    def continue_response(self, owner: Owner, conversation_id: str) -> SSEResponse:
        """Start a run that continues the last response, if it is stopped, truncated, failed or interrupted.

        Args:
            owner: The user's id.
            conversation_id: The id of the conversation.

        Returns:
            A UI message stream with the new parts of that message.

        Raises:
            RequestRejected: The last response has another status, or the application refused the run.
            BusyError: The run could not start.
        """
        return self._start_run(ConversationContext(owner, conversation_id), plan_continuation)

    def resume_response(self, owner: Owner, conversation_id: str) -> SSEResponse | None:
        """Replay and follow the running response.

        Args:
            owner: The user's id.
            conversation_id: The id of the conversation.

        Returns:
            A UI message stream with the whole message, or None if no response is running.
        """
        with suppress(UnknownStreamError):  # the stream's process has just exited
            if stream_id := self._find_stream(owner, conversation_id):
                return self._relay_stream(stream_id, owner, replay=True)
        return None

    def stop_response(self, owner: Owner, conversation_id: str) -> bool:
        """Stop the running response, in any process that shares the hub. Does not wait for it to be stored.

        Args:
            owner: The user's id.
            conversation_id: The id of the conversation.

        Returns:
            Whether a response was running.
        """
        with suppress(UnknownStreamError):
            if stream_id := self._find_stream(owner, conversation_id):
                return self._hub.cancel(stream_id, owner=owner)
        return False

    def delete_conversation(self, owner: Owner, conversation_id: str) -> None:
        """Stop any running response, and delete the conversation's messages. Its usage is retained.

        Args:
            owner: The user's id.
            conversation_id: The id of the conversation. An unknown id is ignored.
        """
        self.stop_response(owner, conversation_id)
        with access_store():
            if conversation := self._store.get_conversation(_format_owner(owner), conversation_id):
                self._store.delete_conversation(conversation.key)

    def delete_owner(self, owner: Owner) -> None:
        """Delete all conversations of `owner`, as `delete_conversation` does, and also the owner's usage.

        A response that is still running records its usage after it has stopped. Call the method again to delete that.

        Args:
            owner: The user's id.
        """
        while conversations := self.list_conversations(owner)["conversations"]:
            for conversation in conversations:
                self.delete_conversation(owner, conversation["id"])
        with access_store():
            self._store.delete_usage(_format_owner(owner))

    def list_messages(self, owner: Owner, conversation_id: str) -> list[Json]:
        """Read the current branch of a conversation.

        Args:
            owner: The user's id.
            conversation_id: The id of the conversation.

        Returns:
            The UI messages, for `useChat`. Empty for an unknown id.
        """
        branch = load_branch(self._store, _format_owner(owner), conversation_id)
        return [build_ui_message(message, self._visible_events) for message in branch.messages]

    def list_conversations(self, owner: Owner, cursor: str | None = None, limit: int = 50) -> Json:
        """Read one page of the conversations of `owner`, starting with the one whose latest run is the newest.

        Args:
            owner: The user's id.
            cursor: The `nextCursor` of the previous page, or None for the first page.
            limit: The maximum number of conversations. Defaults to 50.

        Returns:
            A dict with `conversations`, each with `id`, `title`, `createdAt` and `updatedAt`; and with `nextCursor`,
            which is None on the last page.

        Raises:
            RequestRejected: `cursor` is invalid.
            ConfigError: `limit` is not a positive integer.
        """
        check_count("limit", limit)
        position = _parse_cursor(cursor) if cursor else None
        with access_store():
            conversations = self._store.list_conversations(_format_owner(owner), position, limit + 1)
        page = conversations[:limit]
        return {
            "conversations": [_describe_conversation(conversation) for conversation in page],
            "nextCursor": f"{page[-1].updated_at}-{page[-1].key}" if len(conversations) > limit else None,
        }

    def get_usage(self, owner: Owner, since: datetime | None = None) -> Usage:
        """Sum the usage of the finished runs of `owner`, including those of deleted conversations.

        Args:
            owner: The user's id.
            since: If set, only runs that ended at or after this time count. A naive value is in local time.

        Returns:
            The total usage.
        """
        if since is not None:
            check_type("since", since, datetime, "a datetime")
        since_microseconds = 0 if since is None else round(since.timestamp() * _MICROSECONDS_PER_SECOND)
        with access_store():
            return self._store.sum_usage(_format_owner(owner), since_microseconds)

    def _start_run(self, context: ConversationContext, plan_run: Callable[[Branch], RunPlan]) -> SSEResponse:
        """Plan a run with `plan_run`, commit its input together with a lease, start it, and return its stream."""
        owner = _format_owner(context.owner)
        branch = load_branch(self._store, owner, context.conversation_id)
        check_lease_is_free(branch)
        plan = plan_run(branch)
        client = self._client if isinstance(self._client, ChatClient) else self._client(context)
        check_type("the result of the client function", client, ChatClient, "a provider, a Router or a Workflow")
        options: ChatOptions = {"tenant": owner, **self._options}
        if self._get_options:
            options |= _check_options(self._get_options(context))
        options["approvals"] = plan.approvals
        conversation = acquire_lease(self._store, owner, context.conversation_id, branch, plan)

        responder = Responder(client, plan, conversation.max_history_tokens)
        run = ConversationRun(self._store, conversation, plan.response, responder, self._describe_error)
        earlier_events = map(encode_event, plan.response.events)
        start_event = encode_start_event(plan.response.id, earlier_events, build_metadata(plan.response))
        hooks = ProducerHooks(start_event, run.attach_producer, run.store_message, run.store_result, run.report_retry)
        try:
            self._checkpointer.get().add_run(run)
            workflow = Workflow(responder.stream_response, executor=client.executor)
            stream_id = self._hub.start_with_hooks(
                workflow, plan.build_prompt(), options, hooks, context.owner, conversation.run_id
            )
        except BaseException:
            with suppress(ChatError):
                run.abandon_run(plan.previous_response)
            raise
        return self._relay_stream(stream_id, context.owner, replay=False)

    def _find_stream(self, owner: Owner, conversation_id: str) -> str | None:
        """Return the hub's id for the running response, or None. Waits briefly for a run that is just starting."""
        while True:
            with access_store():
                conversation = self._store.get_conversation(_format_owner(owner), conversation_id)
            if conversation is None or not conversation.run_id:
                return None
            stream_id = self._hub.find(conversation.run_id, owner=owner)
            if stream_id or abs(get_unix_microseconds() - conversation.updated_at) > _STREAM_START_MICROSECONDS:
                return stream_id
            time.sleep(_STREAM_POLL_INTERVAL)

    def _relay_stream(self, stream_id: str, owner: Owner, *, replay: bool) -> SSEResponse:
        return self._hub.relay(stream_id, owner=owner, format="ai-sdk", show=self._visible_events, replay=replay)


def _check_options(options: ChatOptions) -> ChatOptions:
    """Return `options`, or raise ConfigError if they are not valid options for a run."""
    check_type("the result of get_options", options, dict, "a dict of options")
    if "approvals" in options:
        raise ConfigError("approvals is not an option of a ConversationService; the user makes each decision")
    build_request("placeholder prompt", options)
    return options


def _format_owner(owner: Owner) -> str:
    """Return `owner` as the text that is stored, so that 7 and "7" are the same owner."""
    text = str(owner)
    is_valid_type = isinstance(owner, str | int | UUID) and not isinstance(owner, bool)
    if not (is_valid_type and text.isprintable() and 0 < len(text) <= _MAX_OWNER_LENGTH):
        raise ConfigError(
            f"owner must be the user's id: a number, a UUID, or a printable string of 1 to {_MAX_OWNER_LENGTH} "
            f"characters (got a {type(owner).__name__})"
        )
    return text


def _describe_conversation(conversation: StoredConversation) -> Json:
    return {
        "id": conversation.id,
        "title": conversation.title,
        "createdAt": _format_time(conversation.created_at),
        "updatedAt": _format_time(conversation.updated_at),
    }


def _format_time(unix_microseconds: int) -> str:
    return datetime.fromtimestamp(unix_microseconds / _MICROSECONDS_PER_SECOND, UTC).isoformat(timespec="milliseconds")


def _parse_cursor(cursor: str) -> ListPosition:
    if match := _CURSOR_PATTERN.fullmatch(cursor):
        return int(match[1]), match[2]
    raise RequestRejected("`cursor` must be the `nextCursor` of the previous page", HTTPStatus.BAD_REQUEST)
