"""Jobs for another process, which needn't import torch to run them."""

import time

from benchmarks.speed.isolation import Refused


def never_ends():
    yield {"before": 1}
    time.sleep(600)


def refuses():
    yield {}
    raise Refused("too many rules")
