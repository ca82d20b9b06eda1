"""The application of the conversation stress test, and the model that it calls."""

import itertools
import random
import re

from sse_chat import providers
from sse_chat.testing import Reply, Tool

from ..support.vendor_rules import validate_request_body
from .fault_injector import STREAM_FAULTS, TOKENS_PER_RESPONSE

OWNER = "user"
TOOL_NAMES = ("get_order", "refund_order")
APP_SOURCE = """
import json
import os
import random
import time

from flask import Flask

from sse_chat import BreakerPolicy, FunctionTool, RetryPolicy, Router, Timeouts, ToolError, ToolLoop, providers
from sse_chat.conversations import ConversationService
from sse_chat.flask import create_blueprint
from sse_chat.sqlalchemy import SQLAlchemyConversationStore
from sse_chat.wsgi import RelayMiddleware

provider_options = {
    "base_url": os.environ["BASE_URL"],
    "api_key": "k",
    "retry": RetryPolicy(backoff=0.002),
    "timeouts": Timeouts(first_token=0.5, idle=0.3),
}
router = Router(
    [providers.OpenAI("m", **provider_options), providers.Anthropic("m", **provider_options)],
    breaker=BreakerPolicy(cooldown=0.02),
)

def run_tool(name, call_id):
    with open("journal", "a") as journal:
        journal.write(json.dumps([name, call_id, os.getpid()]) + "\\n")
    rng = random.Random(call_id)
    time.sleep(rng.choice([0, 0.02, 0.1]))
    if rng.random() < 0.1:
        raise ToolError(f"result of {call_id}")
    return f"result of {call_id}"

def get_order(call_id: str):
    return run_tool("get_order", call_id)

def refund_order(call_id: str):
    return run_tool("refund_order", call_id)

def create_client(context):
    tools = [get_order, FunctionTool(refund_order, requires_approval=True)]
    return ToolLoop(router, tools, max_concurrent_tools=random.Random(context.conversation_id).choice([1, 3]))

store = SQLAlchemyConversationStore(os.environ["DATABASE_URL"])
service = ConversationService(create_client, store, show=["thinking", "tool_call", "tool_result"])
app = Flask(__name__)
app.wsgi_app = RelayMiddleware(app.wsgi_app)
app.register_blueprint(create_blueprint(service, lambda request: os.environ["OWNER"]), url_prefix="/chat")

@app.after_request
def add_pid_header(response):
    response.headers["X-Pid"] = os.getpid()
    return response
"""


class RandomModel:
    """A FakeServer request handler that returns text, tool calls and faults, determined by `seed` and a counter.

    Each question must contain "label:<label>". A tool call's id is "<label of the last question>_<number>", and is also
    its argument `call_id`.

    Attributes:
        request_errors: The exception for each request that its vendor would reject.
    """

    def __init__(self, seed):
        self.request_errors = []
        self._seed = seed
        self._numbers = itertools.count()

    def __call__(self, request):
        """Validate `request`, and return a pseudorandom Reply."""
        try:
            validate_request_body(providers.Anthropic if "messages" in request.path else providers.OpenAI, request.json)
        except Exception as error:
            self.request_errors.append((error, request.json))
        request_number = next(self._numbers)
        rng = random.Random(f"{self._seed}/{request_number}")
        if rng.random() < 0.08:
            return Reply.error(rng.choice([400, 408, 500, 503]))
        steps = [f"token{request_number}.{index} " for index in range(rng.randrange(TOKENS_PER_RESPONSE))]
        if not steps or rng.random() < 0.4:
            label = re.findall(r"label:(\w+)", request.body.decode())[-1]
            for _ in range(rng.randint(1, 3)):
                call_id = f"{label}_{next(self._numbers)}"
                steps.append(Tool(rng.choice(TOOL_NAMES), {"call_id": call_id}, id=call_id, fragment=16))
        if rng.random() < 0.15:
            insertion_index = rng.randrange(len(steps) + 1)
            steps[insertion_index:insertion_index] = rng.choice(STREAM_FAULTS)
        return Reply(*steps, interval=rng.choice([0, 0.01, 0.03]))
