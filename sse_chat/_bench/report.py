"""Functions that format the measurements as a table, JSON, CSV or a chart."""

import csv
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path

import orjson

from .._types.size_limits import MIB
from .measurement import Measurement
from .recommendation import MeasurementsByPoolSize, Recommendation

_RECOMMENDED_BAR_COLOR = "#2457d6"
_DEFAULT_BAR_COLOR = "#a9b4c9"

_RAW_SAMPLE_FIELDS = ("service_times", "first_token_timings")
# The JSON and CSV field names are a public interface. These differ from the attributes of `Measurement`.
_OUTPUT_NAME_BY_FIELD = {
    "completed_count": "completed",
    "rejected_count": "refused",
    "error_count": "errors",
    "most_common_error": "commonest_error",
    "mean_service_time": "stream_time",
}


def _format_milliseconds(*durations: float | None) -> str:
    """Convert `durations` from seconds to milliseconds, and join them with slashes. None is shown as a hyphen."""
    return "/".join("-" if seconds is None else f"{seconds * 1000:.0f}" for seconds in durations)


# Each key holds the two heading lines of a column.
_CELL_FORMATTER_BY_HEADING: dict[tuple[str, str], Callable[[Measurement], object]] = {
    ("total", "s"): lambda row: f"{row.total_time:.2f}",
    ("tokens", "a second"): lambda row: f"{row.tokens_per_second:.0f}",
    ("queue ms", "p50/p95"): lambda row: _format_milliseconds(row.queue_wait_p50, row.queue_wait_p95),
    ("first token ms", "p50/p95/p99"): lambda row: _format_milliseconds(
        row.first_token_p50, row.first_token_p95, row.first_token_p99
    ),
    ("token gap ms", "p50/p99"): lambda row: _format_milliseconds(row.token_gap_p50, row.token_gap_p99),
    ("refused", ""): lambda row: row.rejected_count,
    ("errors", ""): lambda row: row.error_count,
    ("CPU", "s"): lambda row: f"{row.cpu_time:.2f}",
    ("memory", "MiB"): lambda row: row.peak_memory_bytes // MIB if row.peak_memory_bytes else "-",
    ("threads", ""): lambda row: row.peak_threads,
}


def format_table(measurements: MeasurementsByPoolSize, recommendation: Recommendation) -> str:
    """Return a plain-text table with one row per pool size in `measurements`.

    The "on target" columns show `recommendation.measured_fractions` and `recommendation.predicted_fractions`.
    """
    columns = [["workers", "", *map(str, measurements)]]
    for heading, format_cell in _CELL_FORMATTER_BY_HEADING.items():
        cells = [str(format_cell(measurement)) for measurement in measurements.values()]
        columns.append([*heading, *cells])
    fractions_by_label = {"measured": recommendation.measured_fractions, "expected": recommendation.predicted_fractions}
    for label, fractions in fractions_by_label.items():
        if fractions:
            cells = [f"{fractions[size]:.1%}" if size in fractions else "-" for size in measurements]
            columns.append(["on target", label, *cells])
    aligned_columns = [_align_column(column) for column in columns]
    return "\n".join("  ".join(row).rstrip() for row in zip(*aligned_columns, strict=True))


def _align_column(cells: list[str]) -> list[str]:
    width = max(map(len, cells))
    return [cell.rjust(width) for cell in cells]


def _build_rows(measurements: MeasurementsByPoolSize, recommendation: Recommendation) -> list[dict[str, object]]:
    """Return one JSON or CSV record per pool size in `measurements`.

    The fields `on_target` and `on_target_expected` hold the measured and predicted fractions from `recommendation`.
    """
    field_names = [field.name for field in fields(Measurement) if field.name not in _RAW_SAMPLE_FIELDS]
    return [
        {
            "workers": size,
            **{_OUTPUT_NAME_BY_FIELD.get(name, name): getattr(measurement, name) for name in field_names},
            "on_target": recommendation.measured_fractions.get(size),
            "on_target_expected": recommendation.predicted_fractions.get(size),
        }
        for size, measurement in measurements.items()
    ]


def write_json(
    path: Path,
    measurements: MeasurementsByPoolSize,
    recommendation: Recommendation,
    load_settings: Mapping[str, object],
) -> None:
    """Write `load_settings`, `measurements` and `recommendation` to `path` as one JSON object."""
    target = recommendation.target
    document = {
        "load": load_settings,
        "results": _build_rows(measurements, recommendation),
        "recommendation": {
            "workers": recommendation.pool_size,
            "reason": recommendation.reason,
            "target": {"first_token": target.max_latency, "percentile": target.percentile} if target else None,
            "notes": recommendation.notes,
        },
    }
    path.write_bytes(orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def write_csv(path: Path, measurements: MeasurementsByPoolSize, recommendation: Recommendation) -> None:
    """Write the CSV file `path`, with a header and one row per pool size in `measurements`.

    `recommendation` supplies the fractions of streams that meet the latency target. The only text column starts with
    the name of the exception class, so a vendor's error message cannot inject a spreadsheet formula.
    """
    rows = _build_rows(measurements, recommendation)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_chart(path: Path, measurements: MeasurementsByPoolSize, recommendation: Recommendation, title: str) -> None:
    """Write bar charts of the total time, p95 first-token latency and CPU time in `measurements` to the image `path`.

    The figure is titled `title`, and highlights the bars for `recommendation.pool_size`.
    """
    from matplotlib.figure import Figure

    if recommendation.pool_size:
        title += f"; recommended: {recommendation.pool_size} workers"
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    figure.suptitle(title)
    values_by_subplot_title = {
        "Total time (s)": [measurement.total_time for measurement in measurements.values()],
        "First token, p95 (s)": [measurement.first_token_p95 or 0 for measurement in measurements.values()],
        "CPU time (s)": [measurement.cpu_time for measurement in measurements.values()],
    }
    labels = [str(size) for size in measurements]
    colors = [
        _RECOMMENDED_BAR_COLOR if size == recommendation.pool_size else _DEFAULT_BAR_COLOR for size in measurements
    ]
    for subplot_number, (subplot_title, values) in enumerate(values_by_subplot_title.items(), 1):
        axes = figure.add_subplot(1, len(values_by_subplot_title), subplot_number)
        bars = axes.bar(labels, values, color=colors)
        axes.bar_label(bars, fmt="%.2f")
        axes.set(title=subplot_title, xlabel="workers")
        axes.margins(y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
