"""`Runner`, which repeats measurements and checks targets."""

import compileall
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import orjson

import sse_chat

from .web_load import measure_web_service

_MEASUREMENT_TIMEOUT_SECONDS = 600
_DELAY_BETWEEN_RUNS_SECONDS = 0.05
_STARTUP_CODE_BY_CLIENT = {
    "sse_chat": "from sse_chat.providers import OpenAI; OpenAI('m', api_key='k', base_url='https://127.0.0.1/v1')",
    "openai": "import openai; openai.OpenAI(api_key='k', base_url='https://127.0.0.1/v1').chat.completions",
}
_STARTUP_SCRIPT_TEMPLATE = """
import time
start_time = time.perf_counter()
{startup_code}
print(time.perf_counter() - start_time)
"""


def _measure_startup(client):
    """Return the duration, in seconds, of importing and instantiating `client` in a new interpreter."""
    # pip has already compiled the bytecode of the peer.
    compileall.compile_dir(sse_chat.__path__[0], quiet=1)
    script = _STARTUP_SCRIPT_TEMPLATE.format(startup_code=_STARTUP_CODE_BY_CLIENT[client])
    return {"startup_time": float(subprocess.check_output([sys.executable, "-c", script]))}


def _run_measurement(function_name, arguments):
    """Call the measurement `function_name` with `arguments`, and return its metrics.

    The measured code runs in a new process.
    """
    # These two functions start the measured process themselves.
    if function_name == "measure_web_service":
        # The load generator contains its own model server.
        return measure_web_service(**{name: value for name, value in arguments.items() if name != "origin"})
    if function_name == "measure_startup":
        return _measure_startup(arguments["client"])
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.measurements"],
        input=orjson.dumps({"function": function_name, "arguments": arguments}),
        timeout=_MEASUREMENT_TIMEOUT_SECONDS,
    )
    return orjson.loads(output.splitlines()[-1])


def _compute_medians(runs):
    """Return the median of each numeric metric over `runs`."""
    metric_names = [name for name, value in runs[0].items() if isinstance(value, int | float)]
    return {name: statistics.median(metrics[name] for metrics in runs) for name in metric_names}


class TargetRow(NamedTuple):
    """The table cells that report one performance target."""

    description: str
    comparison: str
    status: str


class Runner:
    """The runner that repeats measurements and records missed targets for all suites.

    Attributes:
        tls_arguments: The arguments that make a measurement use the TLS server.
        missed_targets: A description of each target that was not met.
    """

    def __init__(self, origin, tls_origin, ca_file, default_run_count):
        self._origin = origin
        self._default_run_count = default_run_count
        self.tls_arguments = {"origin": tls_origin, "ca_file": ca_file}
        self.missed_targets = []

    def measure_clients(self, function_name, clients, run_count=None, **arguments):
        """Repeat the measurement `function_name` for each of `clients`, and return the median metrics by client.

        `arguments` holds the keyword arguments of the measurement. Each client is measured `run_count` times (default:
        `_default_run_count`). The runs are interleaved, so that a temporary slowdown of the machine affects all
        clients. For a function without a `client` parameter, pass `[None]` as `clients`.
        """
        runs_by_client = {client: [] for client in clients}
        for _ in range(run_count or self._default_run_count):
            for client in clients:
                run_arguments = {"origin": self._origin, **arguments}
                if client is not None:
                    run_arguments["client"] = client
                runs_by_client[client].append(_run_measurement(function_name, run_arguments))
                time.sleep(_DELAY_BETWEEN_RUNS_SECONDS)
        return {client: _compute_medians(runs) for client, runs in runs_by_client.items()}

    def check_min_ratio(self, description, ratio, minimum):
        """Check that `ratio` is at least `minimum`, and return the result as a `TargetRow` labeled `description`.

        A target that is not met is appended to `missed_targets`.
        """
        return self._record_target(description, f"{ratio:.2f}× (at least {minimum:g}×)", is_met=ratio >= minimum)

    def check_upper_limit(self, description, value, limit, unit=""):
        """Check that `value` is less than `limit`, and return the result as a `TargetRow` labeled `description`.

        A target that is not met is appended to `missed_targets`. `unit` is the suffix of both numbers in the row.
        """
        return self._record_target(description, f"{value:.2f}{unit} (under {limit:g}{unit})", is_met=value < limit)

    def _record_target(self, description, comparison, is_met):
        if not is_met:
            self.missed_targets.append(f"{description}: {comparison}")
        return TargetRow(description, comparison, "yes" if is_met else "**no**")
