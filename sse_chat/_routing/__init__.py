"""The router, which fails over between providers, and the parser of its configuration file."""
