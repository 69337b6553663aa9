"""Frames with which a relay has a willing worker fetch models. Their tags are 20 to 29."""

from tokenferry.link.frame import Frame


class Holdings(Frame, tag=20):
    """From the worker: what it may pull, and what it has pulled."""


class Pull(Frame, tag=21):
    """From the relay: fetch a model."""


PullsUp = Holdings
PullsDown = Pull
