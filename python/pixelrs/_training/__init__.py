"""What all trainers share: their options, the run folder and the loop."""

from .folder import RunFolder
from .loop import Task, fit
from .run import Run
from .validation import hold_out

__all__ = ["Run", "RunFolder", "Task", "fit", "hold_out"]
