"""Frames that say how things stand, and belong to no job. Their tags are 14 to 19."""

from tokenferry.link.frame import Frame


class Gauges(Frame, tag=14):
    """From the worker: how much of each GPU is in use."""


class Unused(Frame, tag=15):
    """From the relay: the offered models that it will send no requests for."""


StatusUp = Gauges
StatusDown = Unused
