"""The peers' tasks. Each gives back its input, so that its result can be checked."""

import subprocess
import sys
from collections.abc import Iterable


def echo(number: int) -> int:
    return number


def true(number: int) -> int:
    subprocess.run(["/bin/true"], check=True, env={})
    return number


def check(results: Iterable[object], count: int) -> None:
    if list(results) != list(range(count)):
        sys.exit("the results are not the inputs")
