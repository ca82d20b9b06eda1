"""Parsers for the error, citation and usage fields that have the same format in several protocols."""

from .._framing.lenient_json import coerce_dict, coerce_list, coerce_str, find_token_count
from .._types.output import Json
from .._types.usage import Usage
from .answer import Answer

_SUCCESS_CODES = (None, "", 0, "0", 200, "200")
_MAX_COST = 1e15
_TICKS_PER_USD = 1e10


def has_error(fields: Json) -> bool:
    """Return whether `fields["error"]` is non-empty. Some servers send an empty error object in every payload."""
    error = fields.get("error")
    return any(error.values()) if isinstance(error, dict) else bool(error)


def is_flat_error(payload: Json) -> bool:
    """Return whether `payload` is an error that is not nested in an `error` field."""
    if "error" in (payload.get("object"), payload.get("type")) or payload.get("detail") or payload.get("error_msg"):
        return True
    has_error_code = payload.get("code") not in _SUCCESS_CODES
    return has_error_code and isinstance(payload.get("message") or payload.get("msg"), str)


def add_search_citations(answer: Answer, payload: Json) -> None:
    """Add the sources that a search service lists in `payload` to `answer` as citations.

    A source may be an object in `search_results`, a URL or an object in `citations`, or both.
    """
    search_results = [coerce_dict(source) for source in coerce_list(payload.get("search_results"))]
    search_result_urls = {coerce_str(source.get("url")) for source in search_results} - {""}
    for search_result in search_results:
        add_source_citation(answer, search_result)
    for source in coerce_list(payload.get("citations")):
        if coerce_str(source) not in search_result_urls:
            add_source_citation(answer, source if isinstance(source, dict) else {"url": source})


def add_source_citation(answer: Answer, source: Json) -> None:
    """Add the URL, title and excerpt of `source` to `answer` as a citation."""
    answer.add_citation(source.get("url"), source.get("title"), source.get("content") or source.get("snippet"))


def parse_usage(usage: Json) -> Usage | None:
    """Convert `usage`, in the Chat Completions or Responses format or that of a compatible server, to a `Usage`.

    Returns None if `usage` has no prompt, completion or total token count.
    """
    # Some servers send usage with every token, so this function is not split into helpers.
    prompt_tokens = find_token_count(usage.get("prompt_tokens"), usage.get("input_tokens"))
    completion_tokens = find_token_count(usage.get("completion_tokens"), usage.get("output_tokens"))
    total_tokens = find_token_count(usage.get("total_tokens"))
    if prompt_tokens is None and completion_tokens is None and total_tokens is None:
        return None
    prompt_tokens = prompt_tokens or 0
    completion_tokens = completion_tokens or 0

    prompt_details = coerce_dict(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    completion_details = coerce_dict(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    cached_tokens = find_token_count(
        prompt_details.get("cached_tokens"),
        usage.get("cached_tokens"),
        usage.get("prompt_cache_hit_tokens"),
        usage.get("num_cached_tokens"),
        usage.get("cache_read_input_tokens"),
    )
    reasoning_tokens = find_token_count(completion_details.get("reasoning_tokens"), usage.get("reasoning_tokens"))
    cache_write_tokens = find_token_count(
        prompt_details.get("cache_write_tokens"),
        prompt_details.get("cache_creation_input_tokens"),
        usage.get("cache_creation_input_tokens"),
    )

    unattributed_tokens = total_tokens - prompt_tokens - completion_tokens if total_tokens and prompt_tokens else 0
    if unattributed_tokens > 0:
        all_cache_tokens = (cached_tokens or 0) + (cache_write_tokens or 0)
        if unattributed_tokens == all_cache_tokens and unattributed_tokens != reasoning_tokens:
            # A gateway forwarded Claude's counts, in which the prompt count excludes cache reads and writes.
            prompt_tokens += unattributed_tokens
        elif reasoning_tokens in (None, 0, unattributed_tokens):
            # Grok and Gemini exclude reasoning tokens from the completion count.
            reasoning_tokens = unattributed_tokens
            completion_tokens += unattributed_tokens
    total_tokens = total_tokens or prompt_tokens + completion_tokens
    cost = parse_cost(usage)
    return Usage(
        prompt_tokens, completion_tokens, total_tokens, cached_tokens, reasoning_tokens, cache_write_tokens, cost
    )


def parse_cost(usage: Json) -> float | None:
    """Return the cost reported in `usage`, in the vendor's billing unit (a currency or credits), or None if absent."""
    cost = usage.get("cost", usage.get("estimated_cost"))
    if isinstance(cost, dict):
        cost = cost.get("total_cost")
    if isinstance(cost, int | float) and 0 <= cost < _MAX_COST:
        return float(cost)
    tick_count = find_token_count(usage.get("cost_in_usd_ticks"))
    return None if tick_count is None else tick_count / _TICKS_PER_USD
