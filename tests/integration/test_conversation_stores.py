"""The contract of `ConversationStore`, for every store and database."""

import re
import uuid
from dataclasses import replace
from functools import partial

import pytest

from sse_chat import Usage
from sse_chat.conversations import ConversationService, MemoryConversationStore
from sse_chat.conversations._messages import Question, encode_message

from ..support.conversation_stores import (
    DIALECT_NAMES,
    build_conversation,
    build_message,
    build_next_version,
    create_database,
    open_sql_store,
    record_queries,
    run_concurrently,
)
from ..support.postgres import postgres_server  # noqa: F401

SQL_STORE_NAMES = [f"{library}-{dialect}" for library in ("sqlalchemy", "django") for dialect in DIALECT_NAMES]
THREAD_COUNT = 8
UNICODE_TEXT = "é 中文 🙂 'single' \"double\" \\u0000 %s :name ?"


@pytest.fixture(params=["memory", *SQL_STORE_NAMES])
def store(request):
    if request.param == "memory":
        yield MemoryConversationStore()
        return
    library_name, dialect_name = request.param.split("-")
    with create_database(request, dialect_name) as database, open_sql_store(library_name, database) as sql_store:
        yield sql_store


@pytest.fixture(params=DIALECT_NAMES)
def database(request):
    with create_database(request, request.param) as empty_database:
        yield empty_database


@pytest.fixture(params=["sqlalchemy", "django"])
def sql_store(request, database):
    with open_sql_store(request.param, database) as opened_store:
        yield opened_store


def insert_conversation(store, *messages, **fields):
    conversation = build_conversation(**fields)
    assert store.save_conversation(conversation, messages) is True
    return conversation


def read_state(store, conversation):
    """Return the stored row that has the owner and id of `conversation`, and the set of messages that have its key."""
    return store.get_conversation(conversation.owner, conversation.id), set(store.list_messages(conversation.key))


def test_empty_store_returns_no_rows(store):
    assert read_state(store, build_conversation()) == (None, set())
    assert store.list_conversations("alice", None, 10) == []
    assert store.sum_usage("alice", 0) == Usage(0, 0, 0)
    store.delete_conversation(uuid.uuid4().hex)


def test_save_with_maximum_values_preserves_every_field(store):
    messages = [
        build_message(data=UNICODE_TEXT * 30_000),
        build_message(parent_id="p" * 32, role="assistant", status="awaiting_approval"),
    ]
    conversation = insert_conversation(
        store,
        *messages,
        owner="🙂" * 255,
        id="i" * 128,
        title=UNICODE_TEXT.ljust(100),
        created_at=2**63 - 3,
        updated_at=2**63 - 2,
        lease_expires_at=2**63 - 1,
        head_id="h" * 32,
        run_id="r" * 32,
        max_history_tokens=2**40,
    )
    assert read_state(store, conversation) == (conversation, set(messages))
    assert store.list_conversations(conversation.owner, None, 1) == [conversation]


def test_save_with_next_version_replaces_and_inserts_messages(store):
    question = build_message()
    response = build_message(role="assistant", status="running")
    conversation = insert_conversation(store, question, response, run_id="r" * 32, max_history_tokens=100)
    conversation = build_next_version(conversation, title="New", updated_at=9, run_id="", max_history_tokens=None)
    new_messages = [replace(response, status="complete", data="[]"), build_message(parent_id=response.id)]
    assert store.save_conversation(conversation, new_messages) is True
    conversation = build_next_version(conversation, head_id=question.id, lease_expires_at=7)
    assert store.save_conversation(conversation, []) is True
    assert read_state(store, conversation) == (conversation, {question, *new_messages})


@pytest.mark.parametrize(
    "fields", [{"version": 1}, {"version": 2}, {"version": 4}, {"version": 1, "key": "b"}, {"version": 3, "key": "b"}]
)
def test_save_with_conflicting_version_or_key_writes_nothing(store, fields):
    message = build_message()
    conversation = build_next_version(insert_conversation(store, message))
    assert store.save_conversation(conversation, [])
    conflicting = replace(conversation, title="Conflict", **fields)
    assert store.save_conversation(conflicting, [replace(message, data="[]"), build_message()]) is False
    assert read_state(store, conversation) == (conversation, {message})
    assert store.list_messages("b") == []


def test_conversation_ids_are_case_sensitive_and_scoped_by_owner(store):
    identities = [("alice", "chat"), ("alice", "Chat"), ("Alice", "chat"), ("alice ", "chat")]
    conversations = [insert_conversation(store, owner=owner, id=chat_id) for owner, chat_id in identities]
    assert [store.get_conversation(*identity) for identity in identities] == conversations
    assert store.list_conversations("Alice", None, 10) == [conversations[2]]
    assert store.get_conversation("%", "chat") is None


def test_delete_retains_usage_and_other_conversations(store):
    other_message = build_message()
    other_conversation = insert_conversation(store, other_message, id="other")
    conversation = insert_conversation(store, build_message(), build_message())
    store.add_usage("run", "alice", 1, Usage(1, 2, 3))
    store.delete_conversation(conversation.key)
    assert read_state(store, conversation) == (None, set())
    assert read_state(store, other_conversation) == (other_conversation, {other_message})
    assert store.sum_usage("alice", 0) == Usage(1, 2, 3)


def test_save_after_delete_cannot_write_to_recreated_conversation(store):
    deleted = insert_conversation(store)
    store.delete_conversation(deleted.key)
    assert not store.save_conversation(build_next_version(deleted), [build_message()])
    recreated = insert_conversation(store)
    assert not store.save_conversation(build_next_version(deleted), [build_message()])
    assert read_state(store, recreated) == (recreated, set())
    assert store.list_messages(deleted.key) == []


def test_concurrent_saves_of_each_version_commit_exactly_one(store):
    candidates = [build_conversation(title=str(index)) for index in range(THREAD_COUNT)]
    expected_messages = set()
    for _ in range(6):
        messages = [build_message() for _ in candidates]
        saves = [
            partial(store.save_conversation, candidate, [message])
            for candidate, message in zip(candidates, messages, strict=True)
        ]
        results = run_concurrently(saves)
        assert results.count(True) == 1
        saved = candidates[results.index(True)]
        expected_messages.add(messages[results.index(True)])
        assert read_state(store, saved) == (saved, expected_messages)
        candidates = [build_next_version(saved, title=str(index)) for index in range(THREAD_COUNT)]


def test_delete_concurrent_with_save_leaves_no_messages(store):
    for _ in range(25):
        conversation = insert_conversation(store, build_message())
        save = partial(store.save_conversation, build_next_version(conversation), [build_message(), build_message()])
        run_concurrently([save, partial(store.delete_conversation, conversation.key)])
        assert read_state(store, conversation) == (None, set())


@pytest.mark.parametrize("page_size", [1, 4])
def test_pagination_with_equal_timestamps_returns_each_conversation_once(store, page_size):
    conversations = [insert_conversation(store, id=str(index), updated_at=2**60 + index % 3) for index in range(18)]
    insert_conversation(store, owner="bob", updated_at=2**60)
    conversations.sort(key=lambda conversation: (conversation.updated_at, conversation.key), reverse=True)
    position = None
    for start in range(0, len(conversations), page_size):
        page = store.list_conversations("alice", position, page_size)
        assert page == conversations[start : start + page_size]
        position = (page[-1].updated_at, page[-1].key)
    assert store.list_conversations("alice", position, page_size) == []


def test_usage_sum_preserves_none_fields_and_types(store):
    usages = [
        Usage(2**53, 1, 2**53 + 1, 5, 6, 7, cost=0.1, estimated=True),
        Usage(10, 20, 30, cached_tokens=0, cost=0.25),
        Usage(1, 2, 3),
    ]
    for ended_at, usage in enumerate(usages):
        store.add_usage(f"run-{ended_at}", "alice", 2**60 + ended_at, usage)
    store.add_usage("run-of-bob", "bob", 2**61, usages[0])
    for index in range(len(usages) + 1):
        expected_usage = sum(usages[index:], Usage(0, 0, 0))
        assert repr(store.sum_usage("alice", 2**60 + index)) == repr(expected_usage)


def test_delete_usage_removes_only_runs_of_owner(store):
    for owner in ("alice", "bob"):
        store.add_usage(f"run-of-{owner}", owner, 1, Usage(1, 2, 3))
    store.delete_usage("alice")
    store.delete_usage("unknown")
    assert [store.sum_usage(owner, 0) for owner in ("alice", "bob")] == [Usage(0, 0, 0), Usage(1, 2, 3)]


def test_add_usage_with_repeated_run_id_keeps_first_record(store):
    run_concurrently([partial(store.add_usage, "run", "alice", 1, Usage(1, 2, 3))] * THREAD_COUNT)
    store.add_usage("run", "alice", 2, Usage(4, 5, 9))
    assert store.sum_usage("alice", 0) == Usage(1, 2, 3)


def test_save_with_failing_message_write_rolls_back_conversation(sql_store):
    conversation = insert_conversation(sql_store)
    with pytest.raises(Exception, match=r"(?i)not.null"):
        sql_store.save_conversation(build_next_version(conversation), [build_message(), build_message(data=None)])
    assert read_state(sql_store, conversation) == (conversation, set())


@pytest.mark.parametrize("message_count", [1000, 10_000])
def test_service_loads_long_conversation_in_two_queries(sql_store, message_count):
    rows = []
    for index in range(message_count):
        question = Question(parent_id=rows[-1].id if rows else "", ui_id=str(index), parts=[])
        rows.append(encode_message(question))
    conversation = insert_conversation(sql_store, *rows, head_id=rows[-1].id)
    service = ConversationService(lambda context: None, sql_store)
    with record_queries(sql_store) as queries:
        messages = service.list_messages("alice", conversation.id)
    assert [message["id"] for message in messages] == [str(index) for index in range(message_count)]
    assert len(queries) == 2


def test_query_plans_use_indexes_without_sorting(sql_store, database):
    sql_store.sum_usage("alice", 0)  # creates the tables
    database.insert_sample_rows(2000)
    with record_queries(sql_store) as queries:
        sql_store.list_conversations("alice", None, 10)
        sql_store.list_conversations("alice", (1000, "1000"), 10)
        sql_store.get_conversation("alice", "1000")
        sql_store.list_messages("1000")
        sql_store.sum_usage("alice", 1990)
    # Each pattern matches the plans of both SQLite and PostgreSQL.
    expected_patterns = [
        "sse_chat_conversation_list",
        "sse_chat_conversation_list.*(\n *Index Cond.*)?updated_at",
        "(INDEX|Index Cond).*conversation_id",
        "sse_chat_message_conversation",
        "sse_chat_usage_owner.*(\n *Index Cond.*)?ended_at",
    ]
    for query, pattern in zip(queries, expected_patterns, strict=True):
        plan = database.explain_query(*query)
        assert re.search(pattern, plan)
        assert not re.search("Seq Scan|Sort|SCAN|B-TREE", plan)


@pytest.mark.parametrize("creator_name", ["sqlalchemy", "django"])
def test_django_and_sqlalchemy_stores_share_tables(database, creator_name):
    other_name = "django" if creator_name == "sqlalchemy" else "sqlalchemy"
    with open_sql_store(creator_name, database) as creator:
        creator.sum_usage("alice", 0)  # creates the tables
        with open_sql_store(other_name, database) as other:
            for writer, reader in [(creator, other), (other, creator)]:
                message = build_message(data=UNICODE_TEXT)
                conversation = insert_conversation(writer, message, updated_at=2**60)
                assert not reader.save_conversation(build_conversation(), [])
                assert read_state(reader, conversation) == (conversation, {message})
                assert reader.save_conversation(build_next_version(conversation), [replace(message, data="[]")])
                assert not writer.save_conversation(build_next_version(conversation), [])
                usage = Usage(1, 2, 3, cached_tokens=4, cost=0.1, estimated=True)
                writer.add_usage(conversation.key, conversation.key, 1, usage)
                assert reader.sum_usage(conversation.key, 0) == usage
                reader.delete_conversation(conversation.key)
                assert read_state(writer, conversation) == (None, set())


@pytest.mark.parametrize("dialect_name", DIALECT_NAMES)
def test_django_and_sqlalchemy_create_equivalent_schemas(request, dialect_name):
    schemas = []
    for library_name in ("sqlalchemy", "django"):
        with create_database(request, dialect_name) as database, open_sql_store(library_name, database) as sql_store:
            sql_store.sum_usage("alice", 0)  # creates the tables
            schemas.append(database.describe_schema())
    assert schemas[0] == schemas[1]
