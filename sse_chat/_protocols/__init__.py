"""Request builders and response decoders for each vendor protocol. This package uses no I/O and no threads."""
