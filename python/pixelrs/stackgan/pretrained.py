"""Text encoders from sentence-transformers, an optional extra. A checkpoint stores the model's name and a probe."""

import functools
from typing import Any

import numpy as np

from ..data.record import Array

_PROBE = "a small red bird"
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


def describe(name: str, device: str) -> dict[str, Any]:
    """What a checkpoint stores of the model."""
    embedding = embed(name, [_PROBE], device, False)[0]
    return {"kind": "pretrained", "name": name, "probe": embedding[:16].tolist(), "size": len(embedding)}


def embed_checked(stored: dict[str, Any], captions: list[str], device: str, progress: bool) -> Array:
    """Other weights under the same name would draw the wrong images, so the probe goes in the same batch."""
    vectors = embed(stored["name"], [_PROBE, *captions], device, progress)
    if vectors.shape[1] != stored["size"] or not np.allclose(vectors[0, :16], stored["probe"], atol=2e-3):
        raise ValueError(
            f"{stored['name']!r} is not the text encoder that this model was trained with. If that one was fine-tuned, "
            "pass its normalised embeddings in place of captions"
        )
    return vectors[1:]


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
