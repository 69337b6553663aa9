"""Engine processes that never outlive the worker."""

from tokenferry.worker.processes.child import Child, free_port, open_child

__all__ = ["Child", "free_port", "open_child"]
