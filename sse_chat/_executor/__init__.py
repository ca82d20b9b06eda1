"""The bounded thread pool that runs streams, and the callback, handle and iterator that consumers use."""
