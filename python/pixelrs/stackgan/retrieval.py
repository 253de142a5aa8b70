"""Whether generated images match their captions. The judge owes nothing to the GAN or to its text encoder: it is a
canonical correlation between real images' features and their captions' words."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from ..data.record import Array

_RIVALS = 99  # wrong captions that an image's own competes with
_MOST_WORDS = 1000
_RIDGE = 1.0  # of a covariance's mean eigenvalue
_FOLDS = 5


@dataclass(frozen=True)
class Descriptions:
    """A vector `[N,D]` for each real image, from all its captions, and one for the caption that was asked for."""

    whole: Array
    asked: Array

    @classmethod
    def of_vectors(cls, vectors: Array, picks: Array) -> Self:
        """From `[N,K,D]`, and which of each image's K was asked for."""
        return cls(vectors.mean(axis=1), vectors[np.arange(len(vectors)), picks])

    @classmethod
    def of_words(cls, captions: list[list[str]], asked: list[str]) -> Self:
        counts = Counter(word for texts in captions for text in texts for word in sorted(_words(text)))
        places = {word: place for place, (word, _) in enumerate(counts.most_common(_MOST_WORDS))}

        def bag(text: str) -> Array:
            vector = np.zeros(len(places), np.float32)
            vector[[places[word] for word in _words(text) if word in places]] = 1
            return vector

        whole = [np.mean([bag(text) for text in texts], axis=0) for texts in captions]
        return cls(np.stack(whole), np.stack([bag(text) for text in asked]))


def _words(text: str) -> set[str]:
    """Each character of Chinese or Japanese counts as a word."""
    return set(re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", text.casefold()))


def scores(real: Tensor, generated: Tensor, descriptions: Descriptions) -> dict[str, float]:
    """How often an image picks its own caption from among 99 others, or all if there are fewer, and over one other.

    Row `k` of each argument belongs to one real image. Each row is judged by a fit to others.
    """
    unique, inverse = np.unique(descriptions.asked, axis=0, return_inverse=True)
    if len(unique) < 2:
        return {}
    owners = torch.from_numpy(inverse.ravel())
    captions = torch.from_numpy(unique).double()
    whole = torch.from_numpy(descriptions.whole).double()
    folds = torch.from_numpy(np.random.default_rng(0).permutation(len(real))) % _FOLDS
    beaten = torch.zeros(2, len(real), dtype=torch.float64)  # other captions, by generated and by real images
    for fold in range(min(_FOLDS, len(real))):
        fitted = folds != fold
        image_weights, text_weights = _canonical(real[fitted], whole[fitted])
        texts = nn.functional.normalize((captions - whole[fitted].mean(0)) @ text_weights)
        for side, features in enumerate((generated, real)):
            for rows in torch.split(torch.nonzero(~fitted).ravel(), 256):
                similarity = (features[rows] - real[fitted].mean(0)) @ image_weights @ texts.T
                beaten[side, rows] = (similarity < similarity.gather(1, owners[rows, None])).sum(1).double()
    others = len(captions) - 1
    drawn = torch.arange(min(_RIVALS, others))
    # The exact chance of beating every one of the rivals, if they are drawn at random.
    wins = ((beaten[..., None] - drawn).clamp(min=0) / (others - drawn)).prod(2).mean(1).tolist()
    pairs = (beaten.mean(1) / others).tolist()
    return {
        "r_precision": wins[0],
        "r_precision_real": wins[1],
        "r_precision_chance": 1 / (len(drawn) + 1),
        "caption_auc": pairs[0],
        "caption_auc_real": pairs[1],
    }


def _canonical(images: Tensor, texts: Tensor) -> tuple[Tensor, Tensor]:
    """Maps of both into one space, in which each direction is weighted by its squared correlation."""
    images = images - images.mean(0)
    texts = texts - texts.mean(0)
    image_whitener, text_whitener = _whitener(images), _whitener(texts)
    cross = (images @ image_whitener).T @ (texts @ text_whitener)
    left, correlations, right = torch.linalg.svd(cross, full_matrices=False)
    return image_whitener @ left * correlations**2, text_whitener @ right.T * correlations**2


def _whitener(centred: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(centred.T @ centred)
    whitener: Tensor = vectors * (values.clamp(min=0) + _RIDGE * values.mean() + 1e-12).rsqrt()
    return whitener
