"""Text encoders from sentence-transformers, an optional extra. A checkpoint stores only the model's name."""

import functools
from typing import Any

import numpy as np

from .data.record import Array

_ADOPTED: dict[str, Any] = {}  # models that the user passed in, which may differ from the published ones


def name_of(model: Any) -> str:
    """The name or folder that loads `model`, a SentenceTransformer or such a name, again."""
    if isinstance(model, str):
        return model
    name = getattr(getattr(model, "tokenizer", None), "name_or_path", None)
    if not name or not hasattr(model, "encode"):
        raise TypeError(
            "text_encoder must be a TextEncoder, an architecture's name, or a sentence-transformers model or its name, "
            f"not {type(model).__name__}"
        )
    _ADOPTED[name] = model
    return str(name)


def embed(name: str, captions: list[str], device: str, progress: bool) -> Array:
    """Unit vectors `[N,D]`."""
    model = _ADOPTED[name] if name in _ADOPTED else _load(name, device)
    vectors = model.encode(captions, normalize_embeddings=True, show_progress_bar=progress and len(captions) > 500)
    return np.ascontiguousarray(vectors, np.float32)


@functools.cache
def _load(name: str, device: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise ImportError(
            f"the text encoder {name!r} needs the 'text' extra: pip install sentence-transformers"
        ) from None
    return SentenceTransformer(name, device=device, trust_remote_code=False, model_kwargs={"use_safetensors": True})
