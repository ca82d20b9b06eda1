"""A model server in a child process, whose response depends on the last message of the request."""

import base64
import multiprocessing
import random
from functools import cache
from itertools import batched

import orjson

from sse_chat.testing import FakeServer, Raw, Reply, Tool

RESPONSE_TEXT = "Done."
END_MARKER = "The end."
# Each value holds the start of a Markdown text, and the part that is repeated.
MARKDOWN_BY_SHAPE = {
    "mixed": ("", "## Step\n\nCheck the **order** with `get_order`.\n\n- One\n- Two\n\n```sh\nls -l\n```\n\n"),
    "code": ("```python\n", "total = sum(item.price for item in order.items)\n"),
    "list": ("", "- Check the **order** with `get_order`, then reply.\n"),
    "table": ("| Order | Status | Note |\n| --- | --- | --- |\n", "| `A-1001` | **Shipped** | It left on Monday. |\n"),
}
_CHARACTERS_PER_FAST_DELTA = 200
_FAST_INTERVAL_SECONDS = 0.005
_PACED_TOKEN_COUNT = 150


@cache
def build_image_url(byte_count):
    """Return a `data:` URL with the PNG signature and `byte_count` incompressible bytes."""
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + random.randbytes(byte_count)).decode()


def _build_reply(request):
    last_message = request.json["messages"][-1]
    match str(last_message["content"]).split() if last_message["role"] == "user" else []:
        case ["call", tool_name, byte_count]:
            return Reply(Tool(tool_name, {"byte_count": int(byte_count)}))
        case ["draw", byte_count]:
            message = {"content": RESPONSE_TEXT, "images": [{"image_url": {"url": build_image_url(int(byte_count))}}]}
            is_stream = request.json.get("stream")
            body = orjson.dumps({"choices": [{"delta" if is_stream else "message": message, "finish_reason": "stop"}]})
            return Reply(Raw(b"data: %s\n\ndata: [DONE]\n\n" % body if is_stream else body), finish_reason=None)
        case ["write", "paced"]:
            tokens = ["word.\n\n" if index % 50 == 49 else "word " for index in range(_PACED_TOKEN_COUNT)]
            return Reply(*tokens, END_MARKER, interval=1 / 30)
        case ["write", shape, byte_count]:
            start, repeated_part = MARKDOWN_BY_SHAPE[shape]
            text = start + repeated_part * (int(byte_count) // len(repeated_part))
            deltas = map("".join, batched(text, _CHARACTERS_PER_FAST_DELTA, strict=False))
            return Reply(*deltas, f"\n{END_MARKER}", interval=_FAST_INTERVAL_SECONDS)
    return Reply(RESPONSE_TEXT)


def _run_server(url_queue):
    url_queue.put(FakeServer(_build_reply, record=False).url)
    multiprocessing.parent_process().join()


def start_scripted_model():
    """Start the server, and return its base URL. The server exits when this process does."""
    context = multiprocessing.get_context("fork")
    url_queue = context.SimpleQueue()
    context.Process(target=_run_server, args=[url_queue], daemon=True).start()
    return url_queue.get()
