"""Measure pool sizes under load, and recommend one."""

import argparse
import math
import re
import sys
import textwrap
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from .._bench import report
from .._bench.measurement import Measurement
from .._bench.processes import run_load_server
from .._bench.recommendation import MAX_POOL_SIZE, MeasurementsByPoolSize, Recommendation, recommend_pool_size
from .._bench.trial import Trial
from .._bench.workload import Workload
from .._provider.registry import import_modules
from .._types.exceptions import ConfigError
from .._types.request import build_request
from .._types.validation import check_count, check_number
from .model_options import add_provider_arguments

_DEFAULT_BUILT_IN_STREAM_COUNT = 200
_DEFAULT_REAL_MODEL_STREAM_COUNT = 20
# The default pool sizes are multiples of the offered load if that is known, and fractions of --streams otherwise.
_OFFERED_LOAD_MULTIPLIERS = (1, 1.25, 1.5, 2)
_STREAM_COUNT_DIVISORS = (8, 4, 2, 1)

_MAX_STREAM_COUNT = 100_000
_MAX_PROCESS_COUNT = 64
_MAX_TOTAL_TOKEN_COUNT = 20_000_000
_MAX_ARRIVAL_RATE = 1e6
_MAX_TRIAL_SECONDS = 24 * 60 * 60
_MIN_INTERVAL_SECONDS = 1e-9

_PROGRESS_LINE_WIDTH = 40
_PARAGRAPH_WIDTH = 100
_ANSI_ERASE_TO_END_OF_LINE = "\x1b[K"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `sse-chat bench` to `parser`."""
    _add_load_arguments(parser)
    target_group = parser.add_argument_group("target")
    target_group.add_argument(
        "--first-token",
        type=float,
        metavar="SECONDS",
        help="the maximum first-token latency (default: the latency without queueing, plus 0.1)",
    )
    target_group.add_argument(
        "--percentile",
        type=float,
        default=95,
        metavar="P",
        help="the percentage of streams that must meet the target (default: %(default)s)",
    )
    model_group = add_provider_arguments(parser)
    model_group.description = "Without -m, the requests go to the built-in server, which runs in another process."
    model_group.add_argument("--prompt", default="Tell a long story.", metavar="TEXT")
    model_group.add_argument("-y", "--yes", action="store_true", help="send the requests without confirmation")
    output_group = parser.add_argument_group("output")
    output_group.add_argument("--json", type=Path, metavar="FILE")
    output_group.add_argument("--csv", type=Path, metavar="FILE")
    output_group.add_argument(
        "--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf chart; requires sse-chat[plot]"
    )


def _add_load_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("load")
    group.add_argument(
        "--sizes", nargs="+", metavar="N,N", help="the pool sizes to measure, per process (default: based on the load)"
    )
    group.add_argument(
        "--processes", type=int, default=1, metavar="N", help="the number of processes that share the load (default: 1)"
    )
    group.add_argument(
        "--streams", type=int, metavar="N", help="the number of streams per pool size (default: 200, or 20 with -m)"
    )
    group.add_argument("--rate", type=float, metavar="X", help="random arrivals per second (default: one burst)")
    group.add_argument("--queue", type=int, metavar="N", help="the executor's max_queue (default: the stream count)")
    group.add_argument(
        "--tokens", type=int, default=100, metavar="N", help="the number of tokens per response (default: %(default)s)"
    )
    group.add_argument(
        "--interval",
        type=float,
        default=0.01,
        metavar="SECONDS",
        help="the delay between tokens of the built-in server (default: %(default)s)",
    )
    group.add_argument(
        "--reader",
        choices=("worker", "selector"),
        default="worker",
        help="the thread that reads each stream: its worker, as with a plain callback or use_selector=False, or the "
        "selector thread, as with stream() or a web response (default: %(default)s)",
    )


def run_command(arguments: argparse.Namespace) -> int:
    """Measure each pool size that `arguments` selects, and report the results.

    Return the exit status: 0 if any stream completed, else 1.
    """
    trial = _build_trial(arguments)
    if arguments.sizes is None:
        pool_sizes = _compute_default_pool_sizes(arguments, trial)
    else:
        pool_sizes = _parse_pool_sizes(arguments.sizes)
    # Validate before measuring, so that an invalid path does not lose the results.
    _validate_output_paths(arguments)
    measurements: dict[int, Measurement] = {}
    with ExitStack() as stack:
        if arguments.model:
            _confirm_requests(trial, len(pool_sizes), is_confirmed=arguments.yes)
        else:
            workload = Workload(arguments.tokens, arguments.interval)
            origin = stack.enter_context(run_load_server())
            trial = replace(
                trial, base_url=origin + workload.build_path(), expected_text="".join(workload.build_tokens())
            )
        try:
            for pool_size in pool_sizes:
                on_progress = partial(_print_progress, pool_size, trial.stream_count)
                measurements[pool_size] = replace(trial, pool_size=pool_size).run_trial(on_progress)
                _print_trial_summary(pool_size, measurements[pool_size])
        except KeyboardInterrupt:
            print(f"\nsse-chat: interrupted after {len(measurements)} of {len(pool_sizes)} sizes", file=sys.stderr)
            raise
        finally:
            if measurements:
                _report_results(measurements, trial, arguments)
    return 0 if any(measurement.completed_count for measurement in measurements.values()) else 1


def _build_trial(arguments: argparse.Namespace) -> Trial:
    """Return the `Trial` that `arguments` describes.

    Raises ConfigError if a number is out of range, `--base-url` or `--api-key-env` is given without `-m`, `--prompt` is
    invalid, or an `--import` module cannot be imported.
    """
    stream_count = arguments.streams
    if stream_count is None:
        stream_count = _DEFAULT_REAL_MODEL_STREAM_COUNT if arguments.model else _DEFAULT_BUILT_IN_STREAM_COUNT
    max_queue = stream_count if arguments.queue is None else arguments.queue
    _validate_numeric_arguments(arguments, stream_count, max_queue)
    _validate_load_size(arguments, stream_count)
    if not arguments.model and (arguments.base_url or arguments.api_key_env):
        raise ConfigError("--base-url and --api-key-env require -m vendor/model")
    # These two calls report an invalid prompt or module before any child process starts.
    build_request(arguments.prompt, {})
    import_modules(arguments.imports)
    return Trial(
        model=arguments.model or "openai-compatible/built-in",
        base_url=arguments.base_url,
        api_key_env=arguments.api_key_env,
        prompt=arguments.prompt,
        max_tokens=arguments.tokens,
        expected_text=None,
        stream_count=stream_count,
        arrival_rate=arguments.rate,
        max_queue=max_queue,
        use_selector=arguments.reader == "selector",
        imports=arguments.imports,
        process_count=arguments.processes,
    )


def _validate_numeric_arguments(arguments: argparse.Namespace, stream_count: int, max_queue: int) -> None:
    """Raise ConfigError if `stream_count`, `max_queue` or a numeric option in `arguments` is out of range."""
    check_count("--streams", stream_count)
    check_count("--tokens", arguments.tokens)
    check_count("--queue", max_queue, minimum=0)
    check_number("--interval", arguments.interval)
    if 0 < arguments.interval < _MIN_INTERVAL_SECONDS:
        raise ConfigError(f"--interval must be 0 or at least {_MIN_INTERVAL_SECONDS:g}, not {arguments.interval:g}")
    if arguments.rate is not None:
        check_number("--rate", arguments.rate, allow_zero=False)
        check_number("--rate", arguments.rate, maximum=_MAX_ARRIVAL_RATE)
    if arguments.first_token is not None:
        check_number("--first-token", arguments.first_token, allow_zero=False)
    if not 1 <= arguments.percentile < 100:
        raise ConfigError(f"--percentile must be at least 1 and less than 100, not {arguments.percentile:g}")
    if not 1 <= arguments.processes <= min(stream_count, _MAX_PROCESS_COUNT):
        raise ConfigError(f"--processes must be from 1 to {_MAX_PROCESS_COUNT}, and at most --streams ({stream_count})")


def _validate_load_size(arguments: argparse.Namespace, stream_count: int) -> None:
    """Raise ConfigError if `stream_count`, the trial duration or the total token count exceeds its limit.

    The limits are `_MAX_STREAM_COUNT` (100,000), `_MAX_TRIAL_SECONDS` (24 hours) and `_MAX_TOTAL_TOKEN_COUNT` (20
    million). The duration is estimated from `arguments.rate`, `arguments.tokens` and `arguments.interval`.
    """
    if stream_count > _MAX_STREAM_COUNT:
        raise ConfigError(f"--streams must be at most {_MAX_STREAM_COUNT:,}, not {stream_count:,}")
    arrival_duration = stream_count / arguments.rate if arguments.rate else 0
    if arrival_duration + arguments.tokens * arguments.interval > _MAX_TRIAL_SECONDS:
        raise ConfigError("one pool size would take more than a day; check --rate, --streams, --tokens and --interval")
    if stream_count * arguments.tokens > _MAX_TOTAL_TOKEN_COUNT:
        raise ConfigError(
            f"--streams times --tokens must be at most {_MAX_TOTAL_TOKEN_COUNT:,}, "
            "because a timestamp is stored for each token"
        )


def _compute_default_pool_sizes(arguments: argparse.Namespace, trial: Trial) -> list[int]:
    """Return up to four pool sizes per process for `trial`, in ascending order.

    The sizes are multiples of the offered load if `trial.arrival_rate` is set and `arguments.model` is not. Otherwise
    they are fractions of `trial.stream_count`.
    """
    if trial.arrival_rate and not arguments.model:
        # The duration of a built-in stream is known, and so is the mean number of busy workers.
        offered_load = trial.arrival_rate * arguments.tokens * arguments.interval
        total_worker_counts = [offered_load * multiplier for multiplier in _OFFERED_LOAD_MULTIPLIERS]
    else:
        total_worker_counts = [trial.stream_count / divisor for divisor in _STREAM_COUNT_DIVISORS]
    pool_sizes = [math.ceil(worker_count / trial.process_count) for worker_count in total_worker_counts]
    return sorted({min(max(pool_size, 1), MAX_POOL_SIZE) for pool_size in pool_sizes})


def _parse_pool_sizes(size_arguments: list[str]) -> list[int]:
    """Return the distinct integers in the comma- or space-separated `size_arguments`, in ascending order.

    Raises ConfigError if there are no items, or if an item is not an integer from 1 to `MAX_POOL_SIZE` (10,000).
    """
    size_texts = " ".join(size_arguments).replace(",", " ").split()
    if not size_texts or not all(map(_is_valid_pool_size, size_texts)):
        raise ConfigError(f"--sizes must be integers from 1 to {MAX_POOL_SIZE}, such as 50,100,200")
    return sorted(set(map(int, size_texts)))


def _is_valid_pool_size(text: str) -> bool:
    return re.fullmatch("[0-9]{1,9}", text) is not None and 0 < int(text) <= MAX_POOL_SIZE


def _validate_output_paths(arguments: argparse.Namespace) -> None:
    """Validate the output paths `arguments.json`, `arguments.csv` and `arguments.plot`.

    Raises ConfigError if a path is a directory, or if its parent directory does not exist. If `arguments.plot` is set,
    also raises ConfigError if its suffix is not .png, .svg or .pdf, or if matplotlib is not installed.
    """
    for path in (arguments.json, arguments.csv, arguments.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ConfigError(f"cannot write {path}: the path must name a file in an existing directory")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError("--plot must name a .png, .svg or .pdf file")
    if arguments.plot and not find_spec("matplotlib"):
        raise ConfigError("--plot requires matplotlib: install the extra sse-chat[plot]")


def _confirm_requests(trial: Trial, pool_size_count: int, is_confirmed: bool) -> None:
    """Print the number of requests that `pool_size_count` runs of `trial` will send, and prompt for confirmation.

    The prompt is skipped if `is_confirmed` is true. Raises ConfigError if the user's input is not "y" or "yes".
    """
    request_count = trial.stream_count * pool_size_count
    provider = trial.create_provider()
    notice = f"This sends {request_count} requests, of up to {trial.max_tokens} tokens each, to {provider}."
    if is_confirmed:
        print(notice, file=sys.stderr, flush=True)
        return
    print(notice, end=" Continue? [y/N] ", file=sys.stderr, flush=True)
    user_input = sys.stdin.readline() if sys.stdin else ""
    if user_input.strip().lower() not in ("y", "yes"):
        raise ConfigError("no requests were sent; enter y at the prompt, or pass --yes")


def _print_progress(pool_size: int, stream_count: int, finished_count: int) -> None:
    """Print a progress line for `pool_size`, which reports that `finished_count` of `stream_count` streams finished.

    The line overwrites the previous progress line. Nothing is printed unless stderr is a terminal.
    """
    if sys.stderr.isatty():
        line = f"{pool_size} workers: {finished_count} of {stream_count} streams"
        print(f"\r{line}{_ANSI_ERASE_TO_END_OF_LINE}\r", end="", file=sys.stderr, flush=True)


def _print_trial_summary(pool_size: int, measurement: Measurement) -> None:
    line = f"{pool_size} workers: {measurement.completed_count} streams in {measurement.total_time:.2f} s"
    if measurement.error_count:
        line += f"; {measurement.error_count} failed, mostly with {measurement.most_common_error}"
    if sys.stderr.isatty():
        # The padding overwrites the progress line.
        line = line.ljust(_PROGRESS_LINE_WIDTH)
    print(line, file=sys.stderr, flush=True)


def _report_results(measurements: MeasurementsByPoolSize, trial: Trial, arguments: argparse.Namespace) -> None:
    """Compute the recommended pool size for `trial`, and print it below a table of `measurements`.

    `arguments` supplies the latency target, and the paths of any JSON, CSV and chart files to write.
    """
    recommendation = recommend_pool_size(
        measurements,
        stream_count=trial.stream_count / trial.process_count,
        arrival_rate=trial.arrival_rate_per_process,
        max_latency=arguments.first_token,
        percentile=arguments.percentile,
    )
    summary = recommendation.reason
    if recommendation.pool_size:
        scope = f" in each of {trial.process_count} processes" if trial.process_count > 1 else ""
        summary = f"Recommended: max_workers={recommendation.pool_size}{scope}. {summary}"
    paragraphs = [textwrap.fill(text, _PARAGRAPH_WIDTH) for text in (summary, *recommendation.notes)]
    print(report.format_table(measurements, recommendation), *paragraphs, sep="\n\n")
    _write_output_files(measurements, recommendation, trial, arguments)


def _write_output_files(
    measurements: MeasurementsByPoolSize, recommendation: Recommendation, trial: Trial, arguments: argparse.Namespace
) -> None:
    """Write `measurements` and `recommendation` to each of `arguments.json`, `arguments.csv` and `arguments.plot`.

    A path that is None is skipped. The JSON file and the chart title also include the load settings of `trial`.
    """
    if arguments.json:
        load_settings = {
            "model": trial.model,
            "streams": trial.stream_count,
            "rate": trial.arrival_rate,
            "queue": trial.max_queue,
            "max_tokens": trial.max_tokens,
            "processes": trial.process_count,
            "reader": arguments.reader,
            "interval": None if arguments.model else arguments.interval,
        }
        report.write_json(arguments.json, measurements, recommendation, load_settings)
    if arguments.csv:
        report.write_csv(arguments.csv, measurements, recommendation)
    if arguments.plot:
        arrival_pattern = f"at {trial.arrival_rate:g} per second" if trial.arrival_rate else "at once"
        title = f"{trial.stream_count} streams of {trial.max_tokens} tokens, {arrival_pattern}"
        report.write_chart(arguments.plot, measurements, recommendation, title)
