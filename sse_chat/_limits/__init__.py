"""Per-provider limits on sending requests: concurrency, the configured rate, and the rate learned from responses."""
