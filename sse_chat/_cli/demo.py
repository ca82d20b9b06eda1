"""The simulated model that `--demo` selects."""

import re

from .._protocols.message_helpers import text_of
from .._types.usage import Usage
from ..testing import RecordedRequest, Reply, Thinking

_MAX_QUOTED_PROMPT_CHARACTERS = 200
_TOKEN_INTERVAL_SECONDS = 0.025
_THINKING_TEXT = "There is no model here, so I will quote the prompt and describe the library."
_CONTENT_TEMPLATE = """You said: "{prompt}"

This answer is simulated. It comes from a server inside this process, over a real socket, a word at a time.

A worker in a bounded pool reads it, and you can stop it at any moment. To ask a real model, pass \
-m vendor/model in place of --demo."""


def build_demo_reply(request: RecordedRequest) -> Reply:
    """Return a scripted response that quotes the last message of `request`. Each word counts as one token."""
    prompt = text_of(request.json["messages"][-1]).strip()
    quoted_prompt = prompt[:_MAX_QUOTED_PROMPT_CHARACTERS]
    if len(prompt) > _MAX_QUOTED_PROMPT_CHARACTERS:
        quoted_prompt += "…"
    all_content_tokens = _split_tokens(_CONTENT_TEMPLATE.format(prompt=quoted_prompt))
    content_tokens = all_content_tokens[: request.json.get("max_tokens")]
    thinking_tokens = [] if request.json.get("reasoning_effort") == "none" else _split_tokens(_THINKING_TEXT)
    prompt_token_count = len(prompt.split())
    completion_token_count = len(thinking_tokens) + len(content_tokens)
    return Reply(
        *map(Thinking, thinking_tokens),
        *content_tokens,
        interval=_TOKEN_INTERVAL_SECONDS,
        finish_reason="stop" if content_tokens == all_content_tokens else "length",
        usage=Usage(prompt_token_count, completion_token_count, prompt_token_count + completion_token_count),
    )


def _split_tokens(text: str) -> list[str]:
    """Split `text` into words, each with its leading whitespace."""
    return re.findall(r"\s*\S+", text)
