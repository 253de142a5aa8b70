"""What all trainers share: their options, the run folder and the loop."""

from .folder import RunFolder, fingerprint, stored_call
from .loop import Task, fit, resumed_model
from .run import Run
from .validation import hold_out

__all__ = ["Run", "RunFolder", "Task", "fingerprint", "fit", "hold_out", "resumed_model", "stored_call"]
