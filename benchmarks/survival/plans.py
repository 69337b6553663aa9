"""A benchmark's sizes, from its command line."""

import argparse
import math
from typing import TypeVar

T = TypeVar("T")


def read_plan(shape: type[T], description: str | None) -> T:
    """`shape` is a dataclass of positive numbers. Each becomes a flag."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in vars(shape()).items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=type(default), default=default, help="default: %(default)s")
    numbers = vars(parser.parse_args())
    if not all(0 < number < math.inf for number in numbers.values()):
        parser.error("every number must be above 0")
    return shape(**numbers)
