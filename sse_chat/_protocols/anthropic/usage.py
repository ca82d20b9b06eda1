"""Token usage accounting for Anthropic Messages responses."""

from ..._framing.lenient_json import coerce_dict, coerce_list, find_token_count
from ..._types.output import Json
from ..._types.usage import Usage
from ..common_fields import parse_cost

_CACHE_TOKEN_FIELDS = ("cache_creation_input_tokens", "cache_read_input_tokens")
_PROMPT_TOKEN_FIELDS = ("input_tokens", *_CACHE_TOKEN_FIELDS)
_TOKEN_FIELDS = (*_PROMPT_TOKEN_FIELDS, "output_tokens", "thinking_tokens")


class UsageAccumulator:
    """The token counts of one response, merged from all of its `usage` objects.

    The reported counts are cumulative, but a later report can omit a count or set it to 0.
    """

    def __init__(self) -> None:
        self._token_counts: dict[str, int] = {}

    def add_report(self, usage: Json) -> Usage | None:
        """Merge `usage` into `_token_counts`. Return the totals, or None if no count has been reported yet."""
        self._update_token_counts(usage)
        token_counts = self._token_counts
        if not token_counts:
            return None
        prompt_tokens = sum(token_counts.get(field_name, 0) for field_name in _PROMPT_TOKEN_FIELDS)
        completion_tokens = token_counts.get("output_tokens", 0)
        return Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            total_tokens=prompt_tokens + completion_tokens,
            cached_tokens=token_counts.get("cache_read_input_tokens"),
            reasoning_tokens=token_counts.get("thinking_tokens"),
            cache_write_tokens=token_counts.get("cache_creation_input_tokens"),
            cost=parse_cost(usage),
        )

    def _update_token_counts(self, usage: Json) -> None:
        token_counts = self._token_counts
        usage_fields = {**usage, **coerce_dict(usage.get("output_tokens_details"))}
        reported_counts = {field_name: find_token_count(usage_fields.get(field_name)) for field_name in _TOKEN_FIELDS}
        has_cache_count_increased = any(
            (reported_counts[field_name] or 0) > token_counts.get(field_name, 0) for field_name in _CACHE_TOKEN_FIELDS
        )
        if has_cache_count_increased and reported_counts["input_tokens"] == 0:
            # This 0 is a correction: the tokens that were reported as uncached input are now reported as cached.
            token_counts["input_tokens"] = 0
        iterations = [coerce_dict(iteration) for iteration in coerce_list(usage.get("iterations"))]
        uncounted_iterations = _find_uncounted_iterations(iterations)
        for field_name, reported_count in reported_counts.items():
            if reported_count is None:
                continue
            iteration_counts = (find_token_count(iteration.get(field_name)) or 0 for iteration in uncounted_iterations)
            total_count = reported_count + sum(iteration_counts)
            token_counts[field_name] = total_count or token_counts.get(field_name, 0)


def _find_uncounted_iterations(iterations: list[Json]) -> list[Json]:
    """Return the entries of `iterations` that are billed but excluded from the top-level token counts.

    These are compactions, advisor calls, and the attempts of models that refused after they had produced output.
    """
    fallbacks = [iteration for iteration in iterations if iteration.get("type") == "fallback_message"]
    uncounted_iterations = []
    for iteration in iterations:
        is_refused = bool(fallbacks) and iteration.get("model") != fallbacks[-1].get("model")
        is_auxiliary = iteration.get("type") in ("compaction", "advisor_message")
        if is_auxiliary or (is_refused and iteration.get("output_tokens")):
            uncounted_iterations.append(iteration)
    return uncounted_iterations
