"""Brings a `Data` from anywhere into the form that its fields promise."""

from .annotations import as_captions, as_embeddings, as_labels, as_names
from .arrays import conform
from .form import Form
from .record import Data, Reading


def checked(data: Data, form: Form, *, allows_many_channels: bool = False) -> Reading:
    images = conform(data.images, form, allows_many_channels=allows_many_channels)
    fitted = Data(
        images,
        None if data.labels is None else as_labels(data.labels, len(images)),
        None if data.captions is None else as_captions(data.captions, len(images)),
        None if data.embeddings is None else as_embeddings(data.embeddings, len(images)),
        None if data.names is None else as_names(data.names, len(images)),
    )
    was_resized = form.size is not None and getattr(data.images, "shape", ())[1:3] != form.size
    return Reading(fitted, was_resized=was_resized)
