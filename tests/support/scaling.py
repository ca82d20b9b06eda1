"""Helpers that assert that the CPU time of an operation is linear in the size of its input."""

import gc
import time

SIZE_FACTOR = 16
MAX_TIME_RATIO = 4 * SIZE_FACTOR  # linear cost gives 16, and quadratic cost gives 256
MIN_SIGNIFICANT_SECONDS = 0.02
MAX_MEASUREMENT_COUNT = 3


def measure_cpu_seconds(operation, argument):
    """Call `operation` with `argument`, and return the thread CPU time in seconds. Garbage collection is disabled."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        start_time = time.thread_time()
        operation(argument)
        return time.thread_time() - start_time
    finally:
        if was_enabled:
            gc.enable()


def assert_linear_time(operation, build_input, size):
    """Assert that the CPU time of `operation` is linear in the size of the input that `build_input` returns.

    The two input sizes are `size // SIZE_FACTOR` and `size`. The larger time must be below MAX_TIME_RATIO (64) times
    the smaller, or below MIN_SIGNIFICANT_SECONDS (0.02). `build_input` is not timed. `operation` must run on the
    calling thread. A measurement above the limit is repeated, because other processes can inflate CPU time.
    """
    small_size = size // SIZE_FACTOR
    operation(build_input(small_size))  # warm-up: runs lazy imports and fills caches
    for _ in range(MAX_MEASUREMENT_COUNT):
        small_seconds = measure_cpu_seconds(operation, build_input(small_size))
        large_seconds = measure_cpu_seconds(operation, build_input(size))
        if large_seconds < max(MIN_SIGNIFICANT_SECONDS, MAX_TIME_RATIO * small_seconds):
            return
    raise AssertionError(f"size {small_size} took {small_seconds:.4f} s, and size {size} took {large_seconds:.4f} s")
