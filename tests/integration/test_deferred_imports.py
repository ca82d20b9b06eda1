"""Tests of the modules that are imported on first use. Each test runs in a new interpreter."""

import os
import textwrap

import pytest

from sse_chat.testing import Reply

from ..support.browser import SSEClient, join_content
from ..support.programs import linux_only, posix_only, run_python
from ..support.web_servers import deploy_app, load_documented_app

PREAMBLE = """
import os, sys, threading
import sse_chat
from sse_chat import providers

def create_provider(**arguments):
    return providers.OpenAICompatible("m", base_url=sys.argv[1], **arguments)

def call_on_import(module_name, function):
    '''Call `function` on the importing thread when the import of `module_name` starts.'''
    sys.addaudithook(lambda event, arguments: event == "import" and arguments[0] == module_name and function())
"""
DEFERRED_MODULES = """requests urllib3 certifi ssl http.client email.utils tenacity jsonschema tempfile tomllib
    sse_chat._client.retry sse_chat._executor.scheduler sse_chat._routing.router sse_chat._workflows.workflow
    sse_chat._protocols.anthropic sse_chat._protocols.responses sse_chat.providers._hosted"""


def run_script(script, *arguments, **process_options):
    return run_python(PREAMBLE + textwrap.dedent(script), *arguments, **process_options)


@linux_only  # other systems have proxy settings outside the environment, which requests reads
@pytest.mark.parametrize("base_url", ["https://127.0.0.1:1/v1", "https://llm.invalid/v1"])
def test_provider_on_construction_does_not_import_deferred_modules(base_url):
    script = """
        provider = providers.OpenAI("m", api_key="k", base_url=sys.argv[1])
        repr(provider)
        provider.close()
        print(sorted(sys.modules.keys() & sys.argv[2].split()))
    """
    environment = {name: value for name, value in os.environ.items() if "CA_BUNDLE" not in name and "SSL_" not in name}
    assert run_script(script, base_url, DEFERRED_MODULES, env=environment) == "[]"


def test_loaders_after_first_call_leave_no_lazy_import_unloaded():
    script = """
        import ast, importlib.util, pathlib
        from sse_chat._http.transport_loader import load_transport_class
        from sse_chat._provider.call_modules import load_call_modules

        load_call_modules()
        load_transport_class()
        lazy_names = set()
        for name, module in sys.modules.copy().items():
            if name.startswith("sse_chat._"):
                for node in ast.parse(pathlib.Path(module.__file__).read_text("utf-8")).body:
                    if isinstance(node, ast.ImportFrom) and node.is_lazy:
                        relative_name = "." * node.level + node.module
                        lazy_names.add(importlib.util.resolve_name(relative_name, module.__package__))
                    elif isinstance(node, ast.Import) and node.is_lazy:
                        lazy_names.update(alias.name for alias in node.names)
        print(*sorted(lazy_names - sys.modules.keys()))
    """
    optional_modules = "pydantic_core sse_chat._types.json_schema.loading sse_chat._types.json_schema.validation"
    assert run_script(script) == optional_modules


@pytest.mark.parametrize(
    "call", ["chat('hi')", "stream_chat('hi').result()", "stream('hi').result()", "map(['hi']).__next__()"]
)
def test_first_call_imports_no_module_outside_fork_guard(serve, call):
    script = """
        from sse_chat._concurrency.import_guard import _import_lock

        def report_unguarded_import(event, arguments):
            if event == "import" and not _import_lock.get()._is_owned():
                print(arguments[0])

        provider = create_provider()
        sys.addaudithook(report_unguarded_import)
        print(eval("provider." + sys.argv[2]).content)
    """
    assert run_script(script, serve("a").url, call) == "a"


def test_first_calls_from_many_threads_succeed(serve):
    script = """
        sys.setswitchinterval(1e-5)
        calls = [
            lambda: create_provider().chat("hi").content,
            lambda: "".join(create_provider().stream("hi")),
            lambda: next(create_provider().map(["hi"])).content,
            lambda: sse_chat.Router([create_provider()]).chat("hi").content,
            lambda: providers.create("vllm/m", base_url=sys.argv[1]).chat("hi").content,
            lambda: __import__("requests").Session and "a",
        ] * 4
        barrier = threading.Barrier(len(calls))
        results = []

        def run_call(call):
            barrier.wait()
            results.append(call())

        threads = [threading.Thread(target=run_call, args=[call]) for call in calls]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        print("".join(results))
    """
    assert run_script(script, serve("a").url) == "a" * 24


def test_first_stream_chat_during_slow_import_returns_and_does_not_time_out(serve):
    script = """
        import time
        has_returned = threading.Event()
        call_on_import("requests", lambda: has_returned.wait() and time.sleep(1.1))
        timeouts = sse_chat.Timeouts(connect=1, first_token=1)
        handle = create_provider(timeouts=timeouts, retry=sse_chat.RetryPolicy(attempts=1)).stream_chat("hi")
        has_returned.set()
        print(handle.result().content)
    """
    assert run_script(script, serve("a").url) == "a"


def test_router_with_hedge_imports_requests_on_construction(serve):
    script = "sse_chat.Router([create_provider()], hedge=1); print('requests' in sys.modules)"
    assert run_script(script, serve("a").url) == "True"


@posix_only
@pytest.mark.parametrize("module_name", ["tenacity", "urllib3.connection"])
def test_fork_during_first_import_does_not_deadlock_child(serve, module_name):
    script = """
        import signal
        is_importing = threading.Event()
        is_forking = threading.Event()
        os.register_at_fork(before=is_forking.set)
        call_on_import(sys.argv[2], lambda: is_importing.set() or is_forking.wait())
        provider = create_provider()
        thread = threading.Thread(target=lambda: provider.stream_chat("hi").result())
        thread.start()
        is_importing.wait()
        child_pid = os.fork()
        if child_pid == 0:
            signal.alarm(10)
            print(provider.chat("hi").content, flush=True)
            os._exit(0)
        thread.join()
        print(os.waitpid(child_pid, 0)[1])
    """
    assert run_script(script, serve("a").url, module_name) == "a\n0"


@posix_only
def test_first_stream_in_preloading_gunicorn_master_does_not_block_workers(serve, tmp_path):
    source = load_documented_app("flask") + "\nhandle = client.stream_chat('hi')\n"
    with (
        deploy_app(tmp_path, source, serve(Reply("a", "b")), options="--preload") as (port, _),
        SSEClient(port).send_request("POST", "/ask", {"prompt": "hi"}) as response,
    ):
        assert join_content(response.events) == "ab"


@posix_only
@pytest.mark.parametrize("module_name", ["tenacity", "_ssl", "urllib3.connection", "requests.sessions"])
def test_first_call_without_free_descriptor_raises_transient_busy_error(serve, module_name):
    script = """
        import resource
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        pending_limits = [(3, limits[1])]

        def lower_limit_once():
            if pending_limits:
                resource.setrlimit(resource.RLIMIT_NOFILE, pending_limits.pop())

        call_on_import(sys.argv[2], lower_limit_once)
        provider = create_provider(verify=sys.argv[3])
        try:
            provider.chat("hi")
        except sse_chat.BusyError:
            print("busy")
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        print(provider.chat("hi").content)
        import requests, urllib3
        print(requests.exceptions.Timeout.__name__, urllib3.exceptions.HTTPError.__name__)
    """
    server = serve("a", tls=True)
    assert run_script(script, server.url, module_name, server.ca_file) == "busy\na\nTimeout HTTPError"


@pytest.mark.parametrize(
    "script",
    [
        "import atexit; atexit.register(print_reply)",
        "threading.Thread(target=lambda: threading.main_thread().join() or print_reply()).start()",
    ],
    ids=["atexit", "thread"],
)
def test_first_chat_after_main_thread_ends_succeeds(serve, script):
    definition = "def print_reply(): print(create_provider().chat('hi').content)\n"
    assert run_script(definition + script, serve("a").url) == "a"


def test_first_call_inside_vcrpy_cassette_is_recorded_and_does_not_affect_later_calls(serve, tmp_path):
    script = """
        import vcr
        provider = create_provider()
        with vcr.use_cassette(sys.argv[2]) as cassette:
            print("".join(provider.stream("hi")), len(cassette))
        print(provider.chat("hi").content)
    """
    assert run_script(script, serve("a", "b").url, tmp_path / "cassette.yaml") == "a 1\nb"


def test_first_call_inside_responses_mock_does_not_affect_later_calls(serve):
    script = """
        import responses
        provider = create_provider()
        with responses.RequestsMock() as mock:
            reply = {"choices": [{"message": {"content": "mock"}, "finish_reason": "stop"}]}
            mock.post(sys.argv[1] + "/chat/completions", json=reply)
            print(provider.chat("hi").content)
        print(provider.chat("hi").content)
    """
    assert run_script(script, serve("a").url) == "mock\na"


def test_register_before_vendor_import_rejects_builtin_name():
    script = """
        try:
            providers.register(type("Custom", (providers.OpenAIStyleProvider,), {"name": "groq"}))
        except sse_chat.ConfigError as error:
            print(error)
    """
    assert "already registered by Groq" in run_script(script)


def test_lazy_exports_support_dir_pickle_and_star_import():
    script = """
        import pickle, types, typing
        print(pickle.loads(b"csse_chat.providers\\nBedrock\\n.").name)
        print(pickle.loads(pickle.dumps(sse_chat.Router)) is sse_chat.Router)
        print(typing.get_type_hints(providers.ProviderArguments)["executor"] == sse_chat.StreamAsyncExecutor | None)
        for module in (sse_chat, providers):
            assert set(module.__all__) <= set(dir(module))
            namespace = {}
            exec(f"from {module.__name__} import *", namespace)
            assert not any(isinstance(namespace[name], types.LazyImportType) for name in module.__all__)
    """
    assert run_script(script) == "bedrock\nTrue\nTrue"
