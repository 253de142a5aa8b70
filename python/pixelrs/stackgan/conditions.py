"""What a StackGAN is trained on besides its images: captions, embeddings or class labels."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from .. import _conditions, text
from .._arguments import choice
from .._devices import device_name
from .._model import is_model_path
from .._training import Run
from ..data import Data
from ..data.annotations import as_embeddings
from ..data.record import Array
from ..text import TextEncoder
from . import pretrained
from .model import StackGAN, are_embeddings

# An encoder, an architecture to train, a pretrained model's name, "embeddings", "classes", or None for no condition.
TextSource = TextEncoder | str | None

_MOSTLY_UNKNOWN = 0.9  # of the words


def described(data: Data, captions: object) -> Data:
    """`data` with the one thing that conditions it. Labels count only where nothing else does."""
    if captions is False:
        return Data(data.images)
    if are_embeddings(captions):
        return Data(data.images, embeddings=as_embeddings(captions, len(data.images)))
    if captions is not None:
        data = text.captioned(data, captions)
    if data.captions is None and data.embeddings is None:
        return data
    return dataclasses.replace(data, labels=None)


def source_for(data: Data, text_encoder: object, recipe: str, start: StackGAN | None) -> TextSource:
    if text_encoder is not None:
        return _named(data, text_encoder)
    kind = start.config["text"]["kind"] if start else None
    if data.embeddings is not None and (kind == "embeddings" or not data.captions):
        return "embeddings"
    if data.captions:
        if start and kind == "pretrained":
            pretrained.embed_checked(start.config["text"], [], start.device, False)
            return str(start.config["text"]["name"])
        return (start and start.text_encoder) or text.default_arch(recipe)
    # One class is no condition.
    return "classes" if data.labels is not None and (kind == "classes" or len(np.unique(data.labels)) > 1) else None


def _named(data: Data, text_encoder: object) -> TextSource:
    if text_encoder == "embeddings":
        return "embeddings"
    text.captioned(data, None)
    if isinstance(text_encoder, str | os.PathLike):
        path = Path(text_encoder).expanduser()
        if is_model_path(path):
            return TextEncoder._as_start(path)
        # A mistyped path must not be sent to a model hub as a name.
        if len(path.parts) > 1 and not path.exists() and Path(path.parts[0]).is_dir():
            raise FileNotFoundError(f"there is no text encoder at {path}")
    if isinstance(text_encoder, str) and "/" not in text_encoder:
        return choice("text_encoder", text_encoder, (*text.ARCHS, "embeddings"))
    return text_encoder if isinstance(text_encoder, TextEncoder) else pretrained.name_of(text_encoder)


def check(sets: list[Data], source: TextSource, start: StackGAN | None) -> None:
    """Before anything trains: refuses sets that lack captions, and says when `start` must learn its text anew."""
    if source in (None, "classes", "embeddings"):
        return
    for data in sets:
        captions = text.all_captions(text.captioned(data, None))
        if isinstance(source, TextEncoder) or source in text.ARCHS:
            text.check_lengths(captions)
    own = start.text_encoder if start else None
    if own is None:
        return
    if not (isinstance(source, TextEncoder) and source._equals(own)):
        warnings.warn("text_encoder replaces that of start, which must learn what captions mean anew", stacklevel=3)
    elif own._native.unknown_share(text.all_captions(sets[0])) > _MOSTLY_UNKNOWN:
        warnings.warn("start knows hardly a word of these captions, and must learn what they mean anew", stacklevel=3)


def stored_form(source: TextSource, data: Data, start: StackGAN | None, run: Run) -> dict[str, Any]:
    """How the checkpoint says where conditions come from. `data` includes any that is held out."""
    if source is None:
        return {"kind": "none"}
    if isinstance(source, TextEncoder):
        return {"kind": "encoder", "encoder": source.config}
    if source == "classes":
        kind, _ = _conditions.describe(data.labels, len(data.images))
        is_known = start is not None and set(kind["labels"]) <= set(start.classes)
        return start.config["text"] if start and is_known else kind
    if source == "embeddings":
        return {"kind": "embeddings", "size": _embeddings_of(data).shape[2]}
    return pretrained.describe(source, device_name(run.cuda))


def columns(data: Data, source: TextSource, stored: dict[str, Any], run: Run) -> dict[str, Any]:
    """Every caption's embedding `[captions,D]` and how many each image owns, or every image's class index `[N]`."""
    if source is None:
        return {}
    if source == "classes":
        if data.labels is None:
            raise ValueError("the training data has labels, so the validation data needs them too")
        return {"conditions": _conditions.class_indices(data.labels, stored["labels"])}
    if source == "embeddings":
        count, each, width = _embeddings_of(data).shape
        return {"conditions": _embeddings_of(data).reshape(-1, width), "counts": np.full(count, each, np.int64)}
    texts = text.caption_columns(text.captioned(data, None))
    if isinstance(source, str):
        embeddings = pretrained.embed(source, texts["conditions"], device_name(run.cuda), run.progress)
    else:
        encoder = TextEncoder(source._checkpoint, run.cuda)
        embeddings = encoder._embed(texts["conditions"], precision=run.precision, progress=run.progress)
    return texts | {"conditions": embeddings}


def _embeddings_of(data: Data) -> Array:
    if data.embeddings is None:
        raise ValueError("the data has no precomputed embeddings: pass them as captions")
    return data.embeddings
