"""Events and the time in; who runs where out. Nothing here waits, or reads a clock."""

from tokenferry.scheduler.core import Outcome, QueueFull, Scheduler
from tokenferry.scheduler.engines import Engine, Seat
from tokenferry.scheduler.tickets import Demand, Ticket

__all__ = ["Demand", "Engine", "Outcome", "QueueFull", "Scheduler", "Seat", "Ticket"]
