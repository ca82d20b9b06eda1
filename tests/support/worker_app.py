"""The documented Flask application, extended with an `X-Pid` response header that identifies the worker."""

from .web_servers import load_documented_app

WORKER_APP_SOURCE = (
    load_documented_app("flask")
    + """
if "REDIS_URL" in os.environ:
    from sse_chat.redis import RedisStore
    hub = StreamHub(RedisStore(os.environ["REDIS_URL"]))

@app.after_request
def add_pid_header(response):
    response.headers["X-Pid"] = os.getpid()
    return response
"""
)
