# mypy: disable-error-code="import-not-found, import-untyped"
"""Times round trips of the Python package. Usage: stored|held COUNT"""

import sys

import fairq
from trips import print_round_trips
from work import echo


class Echo:
    def echo(self, number: int) -> int:
        return number


def main(way: str, count: int) -> None:
    if way == "held":
        with fairq.warm(Echo).hold() as held:
            print_round_trips(held.echo, count)
    else:
        remote = fairq.function(echo)
        print_round_trips(lambda number: remote.submit(number).result(), count)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
