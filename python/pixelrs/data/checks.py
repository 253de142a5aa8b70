"""Brings a `Data` from anywhere into the form that its fields promise."""

from .annotations import as_captions, as_embeddings, as_labels, as_names
from .arrays import conform
from .form import Form
from .record import Data


def checked(data: Data, form: Form, *, allows_many_channels: bool = False) -> Data:
    images = conform(data.images, form, allows_many_channels=allows_many_channels)
    return Data(
        images,
        None if data.labels is None else as_labels(data.labels, len(images)),
        None if data.captions is None else as_captions(data.captions, len(images)),
        None if data.embeddings is None else as_embeddings(data.embeddings, len(images)),
        None if data.names is None else as_names(data.names, len(images)),
    )
