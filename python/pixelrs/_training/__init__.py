"""What all trainers share: their options, the run folder and the loop."""

from .folder import RunFolder, fingerprint, stored_call
from .loop import Task, fit
from .options import RunOptions, takes_run_options
from .phase import Phase
from .run import Run
from .validation import hold_out

__all__ = [
    "Phase",
    "Run",
    "RunFolder",
    "RunOptions",
    "Task",
    "fingerprint",
    "fit",
    "hold_out",
    "stored_call",
    "takes_run_options",
]
