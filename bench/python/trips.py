"""Times round trips in the same way for every contender."""

import sys
import time
from collections.abc import Callable

WARM_UP = 50


def print_round_trips(echo: Callable[[int], object], count: int) -> None:
    """Makes one call after another, and prints each one's milliseconds."""
    times = []
    for number in range(WARM_UP + count):
        began = time.perf_counter()
        result = echo(number)
        times.append(1000 * (time.perf_counter() - began))
        if result != number:
            sys.exit(f"the result of {number} is {result!r}")
    print(*times[WARM_UP:])
