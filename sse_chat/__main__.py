"""The entry point of `python -m sse_chat`."""

import sys

from ._cli.main import main

sys.exit(main())
