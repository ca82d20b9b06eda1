"""CPU-bound work for a thread or a process. `python -m benchmarks.cpu_load SECONDS` runs it as a process."""

import sys
import time


def run_cpu_bound_loop(duration=4):
    """Execute Python bytecode for `duration` seconds without blocking, to contend for the GIL and for one core."""
    deadline = time.monotonic() + duration
    while time.monotonic() < deadline:
        sum(number * number for number in range(1000))


if __name__ == "__main__":
    run_cpu_bound_loop(float(sys.argv[1]))
