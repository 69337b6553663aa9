"""Moved to `tokenferry.pipeline.spelling`."""

from tokenferry.pipeline.spelling import remove_twins

__all__ = ["remove_twins"]
