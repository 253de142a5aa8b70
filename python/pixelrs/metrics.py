"""Scores of generated images against real ones, in a classifier's features. Needs the `metrics` extra."""

import copy
import importlib.util
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .data.record import Array

DEFAULT_EXTRACTOR = "resnet18.a1_in1k"
STANDARD_EXTRACTOR = "inception-v3-compat"  # the 2015 TensorFlow weights, on which FID is defined
LEAST_IMAGES = 4  # two for each half of the Inception score and of caption retrieval

_PART = 1000  # images in each subset of the kernel distance, and at least in each split of a large Inception score
_RIVALS = 99  # wrong captions that an image's own competes with
_RIDGE = 0.1  # of the mean eigenvalue of the features' Gram matrix


@dataclass(frozen=True)
class Extractor:
    """`network` maps uint8 `[N,3,H,W]` to features `[N,F]`, or to features and class logits."""

    name: str
    network: Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]
    device: str
    is_standard: bool = False

    def __call__(self, batches: Iterable[Array]) -> tuple[Tensor, Tensor | None]:
        """Features and any logits of uint8 `[N,H,W,3]` batches. Only one batch of images is held at a time."""
        features, logits = [], []
        for images in batches:
            with torch.no_grad():
                outputs = self.network(torch.tensor(images, device=self.device).permute(0, 3, 1, 2))
            first, *rest = outputs if isinstance(outputs, tuple) else (outputs,)
            if first.ndim != 2 or len(first) != len(images) or not first.isfinite().all():
                raise ValueError(
                    f"the extractor must return finite features [{len(images)},F], but its shape is {list(first.shape)}"
                )
            features.append(first.cpu().double())
            logits += [each.cpu().double() for each in rest]
        return torch.cat(features), torch.cat(logits) if logits else None


def open_extractor(extractor: str | nn.Module, device: str) -> Extractor:
    """From "inception", the name of a timm model, or a module that takes floats in [0, 1]."""
    _require("torchmetrics")
    if isinstance(extractor, nn.Module):
        return _adopted(extractor, device)
    if not isinstance(extractor, str):
        raise TypeError(f"extractor must be 'inception', a timm model's name or a torch module, not {extractor!r:.80}")
    try:
        return (
            _standard_inception(device) if extractor in ("inception", STANDARD_EXTRACTOR) else _timm(extractor, device)
        )
    except OSError as error:
        raise OSError(
            f"cannot get the weights of {extractor!r} ({error}): connect once, or pass a torch module as extractor"
        ) from error


def _require(*modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f"evaluate needs {' and '.join(missing)}, from the 'metrics' extra: "
            "pip install timm torch-fidelity torchmetrics"
        )


def _adopted(module: nn.Module, device: str) -> Extractor:
    """The caller's module keeps its own device and training mode."""
    own = copy.deepcopy(module).to(device).eval()
    return Extractor(type(module).__name__, lambda images: own(images / 255), device)


def _standard_inception(device: str) -> Extractor:
    _require("torch_fidelity")
    untyped = importlib.import_module("torch_fidelity.feature_extractor_inceptionv3")
    network = untyped.FeatureExtractorInceptionV3(STANDARD_EXTRACTOR, ["2048", "logits_unbiased"])
    return Extractor(STANDARD_EXTRACTOR, network.to(device).eval(), device, is_standard=True)


def _timm(name: str, device: str) -> Extractor:
    _require("timm")
    import timm

    if not timm.is_model(name):
        raise ValueError(f"extractor={name!r} is neither 'inception' nor a timm model such as {DEFAULT_EXTRACTOR!r}")
    model: Any = timm.create_model(name, pretrained=True).to(device).eval()
    settings = model.pretrained_cfg
    mean, spread = (torch.tensor(settings[key], device=device).view(3, 1, 1) for key in ("mean", "std"))

    def network(images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        resized = nn.functional.interpolate(images / 255, settings["input_size"][1:], mode="bilinear", antialias=True)
        maps = model.forward_features((resized - mean) / spread)
        features: Tensor = model.forward_head(maps, pre_logits=True)
        return (features, model.forward_head(maps)) if model.num_classes else features

    return Extractor(f"timm/{name}", network, device)


class _Extracted(nn.Identity):
    """Lets torchmetrics share features that were computed once."""

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        self.num_features = features.shape[1]


def image_scores(real: Tensor, generated: Tensor, logits: Tensor | None, is_standard: bool) -> dict[str, float]:
    """The distances between two sets of features, and the Inception score of the generated set's `logits`."""
    from torchmetrics.image.fid import FrechetInceptionDistance
    from torchmetrics.image.inception import InceptionScore
    from torchmetrics.image.kid import KernelInceptionDistance

    count, extracted = len(real), _Extracted(real)
    # torchmetrics shuffles with torch's global generator.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        torch.default_generator.manual_seed(0)
        warnings.filterwarnings("ignore", "Metric .* will save all extracted features")
        frechet = FrechetInceptionDistance(extracted)
        kernel = KernelInceptionDistance(extracted, subsets=100 if count > _PART else 1, subset_size=min(count, _PART))
        for metric in (frechet, kernel):
            metric.update(real, real=True)
            metric.update(generated, real=False)
        scores = {
            "fid" if is_standard else "frechet_distance": frechet.compute(),
            "kernel_distance": kernel.compute()[0],
        }
        if logits is not None:
            inception = InceptionScore(extracted, splits=min(10, max(2, count // _PART)))
            inception.update(logits)
            scores["inception_score"] = inception.compute()[0]
    return {name: float(score) for name, score in scores.items()}


def retrieval_scores(real: Tensor, generated: Tensor, embeddings: Array) -> dict[str, float]:
    """How often an image picks its own caption from among 99 others, or from all of them if there are fewer.

    Row `k` of each argument belongs to one caption. The judge owes nothing to the GAN: it is a ridge regression from
    real images' features to their embeddings, fitted on each half of the rows in turn and used on the other.
    """
    unique, inverse = np.unique(embeddings, axis=0, return_inverse=True)
    if len(unique) < 2:
        return {}
    owners, captions = torch.from_numpy(inverse.ravel()), torch.from_numpy(unique).double()
    captions = nn.functional.normalize(captions - captions[owners].mean(0))
    halves = torch.from_numpy(np.random.default_rng(0).permutation(len(real))).chunk(2)
    wins = {"r_precision": 0.0, "r_precision_real": 0.0}
    for fitted, held in (halves, halves[::-1]):
        centre = real[fitted].mean(0)
        weights = _ridge(real[fitted] - centre, captions[owners[fitted]])
        for name, features in zip(wins, (generated, real), strict=True):
            for rows in torch.split(held, 256):
                wins[name] += _expected_wins((features[rows] - centre) @ weights @ captions.T, owners[rows])
    chance = 1 / min(_RIVALS + 1, len(captions))
    return {name: total / len(real) for name, total in wins.items()} | {"r_precision_chance": chance}


def _ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    gram = inputs.T @ inputs
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
    weights: Tensor = torch.linalg.solve(gram, inputs.T @ targets)
    return weights


def _expected_wins(scores: Tensor, owners: Tensor) -> float:
    """Sums, over rows of `[N, captions]`, the exact chance that the own caption beats rivals drawn at random."""
    beaten = (scores < scores.gather(1, owners[:, None])).sum(1, keepdim=True)
    others = scores.shape[1] - 1
    drawn = torch.arange(min(_RIVALS, others), dtype=scores.dtype)
    return float(((beaten - drawn).clamp(min=0) / (others - drawn)).prod(1).sum())
