"""Scores of generated images against real ones, in a classifier's features. Needs the `metrics` extra."""

import copy
import importlib.util
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..data.record import Array

# Classifiers rate a blob of the right texture as highly as a photograph (Stein et al. 2023), and training reads one.
DEFAULT_EXTRACTOR = "vit_small_patch14_dinov2.lvd142m"
STANDARD_EXTRACTOR = "inception-v3-compat"  # the 2015 TensorFlow weights, on which FID is defined
LEAST_IMAGES = 4  # two for each half of the Inception score and of caption retrieval

_PART = 1000  # images in each subset of the kernel distance, and at least in each split of a large Inception score
_NEIGHBOURS = 5
_SELF_SUPERVISED_SIDE = 224  # DINOv2's own 518 pixels take five times as long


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
    sized: dict[str, Any] = {"img_size": _SELF_SUPERVISED_SIDE} if "dinov2" in name else {}
    model: Any = timm.create_model(name, pretrained=True, **sized).to(device).eval()
    settings = model.pretrained_cfg
    size = (_SELF_SUPERVISED_SIDE,) * 2 if sized else settings["input_size"][1:]
    mean, spread = (torch.tensor(settings[key], device=device).view(3, 1, 1) for key in ("mean", "std"))

    def network(images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        resized = nn.functional.interpolate(images / 255, size, mode="bilinear", antialias=True)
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
    return {name: float(score) for name, score in scores.items()} | {"coverage": _coverage(real, generated)}


def _coverage(real: Tensor, generated: Tensor) -> float:
    """The share of real images with a generated one among their nearest real neighbours (Naeem et al. 2020)."""
    neighbours = min(_NEIGHBOURS, len(real) - 1)
    covered = 0
    for part in torch.split(real, _PART):
        radii = torch.cdist(part, real).kthvalue(neighbours + 1).values  # each image is its own nearest
        covered += int((torch.cdist(part, generated).min(1).values <= radii).sum())
    return covered / len(real)
