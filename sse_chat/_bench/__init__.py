"""The implementation of `sse-chat bench`: a load server, a load generator, a pool size recommendation and reports."""
