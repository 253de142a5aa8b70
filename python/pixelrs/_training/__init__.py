"""What all trainers share: their options, the run folder and the loop."""

from .folder import RunFolder, fingerprint, stored_call
from .loop import Task, fit
from .options import RunOptions, takes_run_options
from .phase import Columns, Feed, Phase
from .run import Run
from .validation import Sets, words_of

__all__ = [
    "Columns",
    "Feed",
    "Phase",
    "Run",
    "RunFolder",
    "RunOptions",
    "Sets",
    "Task",
    "fingerprint",
    "fit",
    "stored_call",
    "takes_run_options",
    "words_of",
]
