"""The OpenAI Chat Completions protocol, including the variants that compatible servers implement."""
