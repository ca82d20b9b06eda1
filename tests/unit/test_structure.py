"""Tests of the structure of `sse_chat`: import layering, private attribute access and public exports."""

import ast
import functools
import graphlib
import importlib
import re
from importlib.util import resolve_name

import pytest

from ..support.programs import ROOT

LAYERS = [
    "_types",
    "_framing",
    "sse",
    "_protocols",
    "_concurrency",
    "_http",
    "_limits",
    "_executor",
    "_client",
    "_provider",
    "protocol",
    "providers",
    "_workflows",
    "mcp",
    "_integrations",
    "wsgi",
    "conversations",
    "redis",
    "_routing",
    "__init__",
    "flask",
    "sqlalchemy",
    "django",
    "otel",
    "testing",
    "_bench",
    "_cli",
    "__main__",
]
LAYERS_BY_LIBRARY = {
    "requests": {"_http"},
    "urllib3": {"_http"},
    "tenacity": {"_client"},
    "botocore": {"providers"},
    "redis": {"redis"},
    "opentelemetry": {"otel"},
    "sqlalchemy": {"sqlalchemy"},
    **{name: {"mcp"} for name in ("mcp", "anyio", "asyncio", "httpx2")},
    "flask": {"flask"},
    "django": {"django"},
}
EXPORTS_BY_MODULE = {
    "sse_chat": """APIError AllProvidersFailedError Attempt AuthenticationError BadRequestError BreakerPolicy
        BusyError CallRecord CallStats CallbackError CancellationHandle ChatClient ChatError ChatOptions ChatProvider
        ChatRequest ChatResult ChatStream Citation ClosedError ConcurrencyLimit ConfigError ContentEvent
        ContextLengthError DataEvent DeadlineError ExecutorStats MalformedError ModerationError NetworkError
        OpenAIStyleProvider ProtocolError ProviderHealth QuotaError RateLimit RateLimitError RetryPolicy Router Run
        ServerError StreamAsyncExecutor StreamCallback StreamCancelled StreamEvent ThinkingEvent Timeouts
        TooManyTurnsError ToolCall ToolCallEvent ToolError ToolLoop ToolOutput ToolResultEvent TruncatedError
        UnknownStreamError Usage Workflow __version__ estimate_tokens protocol providers sse
        ApprovalRequestEvent FileEvent FunctionTool GeneratedFile ToolArgumentsDelta ToolContext get_tool_context""",
    "sse_chat.providers": """AIHubMix Anthropic AzureOpenAI BaiLian Bedrock ChatProvider DeepSeek Gemini GeminiNative
        Groq LlamaCpp Mistral Moonshot Ollama OpenAI OpenAICompatible OpenAIResponses OpenAIStyleProvider OpenRouter
        ProviderArguments SiliconFlow VLLM VendorError VertexAI XAI Zhipu create register""",
    "sse_chat.protocol": """
        APIError Answer Attachment AuthenticationError BadRequestError ByteFraming ChatProvider ChatRequest
        ChatResult ConfigError ContextLengthError Decoder Envelope ErrorFrame EventFraming HistoryRules
        HttpRequest Json JsonFraming MalformedError ModerationError PendingCall PerProcess QuotaError
        RateLimitError ServerError Usage VendorError acceptable_id arguments_of attachment_in own_state parts_of
        register required_text schema_of text_of without_unset""",
    "sse_chat.sse": "ServerSentEvent decode encode",
    "sse_chat.wsgi": """EventLog LocalStream MachineStore MemoryStore RelayMiddleware SSEResponse Store StreamHub
        Watcher from_ui_messages parse_ui_approvals""",
    "sse_chat.conversations": """ConversationContext ConversationService ConversationStore MemoryConversationStore
        RequestRejected StoredConversation StoredMessage""",
    "sse_chat.flask": "create_blueprint",
    "sse_chat.django": "DjangoConversationStore create_urlpatterns to_django_response",
    "sse_chat.redis": "RedisLimit RedisRateLimit RedisStore",
    "sse_chat.sqlalchemy": "SQLAlchemyConversationStore",
    "sse_chat.mcp": "McpToolset",
    "sse_chat.otel": "OpenTelemetryObserver",
    "sse_chat.testing": "Cut FakeServer Pause Raw RecordedRequest Reply Stall Thinking Tool Wait",
}
# Accesses to private attributes of other libraries, as (module, attribute name) pairs.
ALLOWED_PRIVATE_ACCESSES = {
    ("_http.connections", "_fp"),
    ("_concurrency.shutdown", "_register_atexit"),
    ("_concurrency.shutdown", "_threads_queues"),
    ("_integrations.uwsgi_fork", "_current_frames"),
    *(("_integrations.django_request", name) for name in ("_body", "_load_post_and_files", "_read_started", "_stream")),
    ("_integrations.flask_context", "_get_current_object"),
    *(("_integrations.sqlalchemy_sessions", name) for name in ("_connections", "_current_fn", "_safe_close_cursor")),
}


@functools.cache
def parse_modules():
    """Return the dotted name and the syntax tree of each source file in sse_chat."""
    modules = []
    for path in (ROOT / "sse_chat").rglob("*.py"):
        module_name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        modules.append((module_name, ast.parse(path.read_text("utf-8"))))
    return modules


def resolve_imported_names(node, module_name):
    """Return the absolute names that `node` imports into the module `module_name`, each split at the dots."""
    if isinstance(node, ast.ImportFrom):
        package_name = module_name.rpartition(".")[0]
        source_module = resolve_name("." * node.level + (node.module or ""), package_name)
        return [[*source_module.split("."), alias.name] for alias in node.names]
    if isinstance(node, ast.Import):
        return [alias.name.split(".") for alias in node.names]
    return []


def iter_runtime_nodes(tree):
    """Yield the nodes of `tree`, except those under `if TYPE_CHECKING`."""
    for statement in tree.body:
        if not (isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING"):
            yield from ast.walk(statement)


def iter_imports():
    """Yield `(layer, name_parts)` for each import in sse_chat, where `layer` contains the importing module."""
    for module_name, tree in parse_modules():
        layer = module_name.split(".")[1]
        for node in ast.walk(tree):
            for name_parts in resolve_imported_names(node, module_name):
                yield layer, name_parts


def is_foreign_private_access(node):
    """Return whether `node` accesses a private attribute of an object other than `self` or `super()`."""
    if not isinstance(node, ast.Attribute) or not re.match("_[a-z]", node.attr):
        return False
    if node.attr in ("_replace", "_asdict", "_exit"):  # documented names of named tuples and of `os`
        return False
    return ast.unparse(node.value) not in ("self", "super()")


def test_layers_do_not_import_higher_layers():
    dependencies = {(layer, name_parts[1]) for layer, name_parts in iter_imports() if name_parts[0] == "sse_chat"}
    assert len(dependencies) > 30
    violations = [
        (layer, imported_layer)
        for layer, imported_layer in dependencies
        if LAYERS.index(imported_layer) > LAYERS.index(layer)
    ]
    assert violations == []


def test_runtime_import_graph_has_no_cycles():
    import_names = {module_name.removesuffix(".__init__") for module_name, _ in parse_modules()}
    import_graph = {}
    for module_name, tree in parse_modules():
        dependencies = set()
        for node in iter_runtime_nodes(tree):
            for name_parts in resolve_imported_names(node, module_name):
                dependency = ".".join(name_parts)
                if dependency not in import_names:  # a member of a module, not a module
                    dependency = ".".join(name_parts[:-1])
                dependencies.add(dependency)
        import_graph[module_name.removesuffix(".__init__")] = dependencies & import_names
    sorted_modules = list(graphlib.TopologicalSorter(import_graph).static_order())
    assert len(sorted_modules) == len(import_graph)
    assert len(import_graph) > 100


def test_private_attribute_accesses_in_package_match_allowlist():
    accesses = {
        (module_name.removeprefix("sse_chat."), node.attr)
        for module_name, tree in parse_modules()
        for node in ast.walk(tree)
        if is_foreign_private_access(node)
    }
    assert accesses == ALLOWED_PRIVATE_ACCESSES


def test_library_imports_grouped_by_layer_match_allowlist():
    actual_layers_by_library = {
        library: {layer for layer, name_parts in iter_imports() if name_parts[0] == library}
        for library in LAYERS_BY_LIBRARY
    }
    assert actual_layers_by_library == LAYERS_BY_LIBRARY


def test_wire_format_layers_import_no_io_or_threading_modules():
    imported_modules = {
        name_parts[0] for layer, name_parts in iter_imports() if layer in ("_types", "_framing", "_protocols")
    }
    assert imported_modules & {"socket", "ssl", "threading", "queue", "select"} == set()


@pytest.mark.parametrize("module_name", EXPORTS_BY_MODULE)
def test_public_module_on_import_exports_only_listed_names(module_name):
    module = importlib.import_module(module_name)
    assert sorted(module.__all__) == sorted(EXPORTS_BY_MODULE[module_name].split())
    assert all(hasattr(module, name) for name in module.__all__)
