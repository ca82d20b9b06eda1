"""The lifecycle of one call, from admission to its terminal callback: routing, circuit breaking and retries."""
