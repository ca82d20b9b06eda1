"""A sample message history and request options that together use every vendor-independent request feature."""

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}

TOOL = {"type": "function", "function": {"name": "weather", "description": "Look it up", "parameters": SCHEMA}}

CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}

IMAGE_URLS = ["data:image/png;base64,AAAA", "https://example.com/a.png"]

PARTS = [{"type": "text", "text": "Look"}, *({"type": "image_url", "image_url": {"url": url}} for url in IMAGE_URLS)]

HISTORY = [
    {"role": "user", "content": PARTS},
    {"role": "assistant", "content": "Checking", "tool_calls": [CALL, {**CALL, "id": "c2"}]},
    {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    {"role": "tool", "tool_call_id": "c2", "content": "Wind"},
]

OPTIONS = {
    "system": "Be brief",
    "temperature": 0,
    "max_tokens": 9,
    "thinking": "high",
    "tools": [TOOL],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA, "strict": True}},
}
