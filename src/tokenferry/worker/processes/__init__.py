"""Engine processes that never outlive the worker."""

from tokenferry.worker.processes.child import Child, open_child
from tokenferry.worker.processes.ports import free_port

__all__ = ["Child", "free_port", "open_child"]
