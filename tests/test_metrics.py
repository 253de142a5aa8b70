"""`StackGAN.evaluate`, with tiny local feature extractors."""

import sys

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch_fidelity import feature_extractor_inceptionv3

import pixelrs
from pixelrs.stackgan import metrics, retrieval
from reference import stackgan as reference
from reference.stackgan import tiny_config

EMBEDDINGS = np.random.default_rng(0).normal(size=(70, 7)).astype(np.float32)
IMAGE_KEYS = {"extractor", "samples", "frechet_distance", "kernel_distance", "coverage"}
RETRIEVAL_KEYS = {"r_precision", "r_precision_real", "r_precision_chance", "caption_auc", "caption_auc_real"}


class Patches(nn.Module):
    def forward(self, images):
        assert not self.training and images.min() >= 0 and images.max() <= 1 and len(images) <= 32
        return 30 * nn.functional.adaptive_avg_pool2d(images, 4).flatten(1)


def random_model(**changes):
    """With captions, they alone decide the image."""
    config = tiny_config("v2", 64, recipe="fast", augment=False, **changes)
    generator = reference.random_generator(config)
    generator.h_net1.fc[0].weight.data[:, config["condition"] :] = 0
    return reference.native_model(config, generator)


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def own_images(model):
    return np.asarray(model.sample(EMBEDDINGS, seed=0))


def test_distances_and_the_inception_score_follow_their_definitions():
    torch.manual_seed(0)
    real = torch.randn(50, 4).double()
    generated, logits = 2 * real + 1, 50 * torch.eye(3).double().repeat(200, 1)
    scores = metrics.image_scores(real, generated, logits, False)
    # The covariances are C and 4C, which leaves the trace of C.
    assert scores["frechet_distance"] == pytest.approx(float((real.mean(0) + 1).square().sum() + real.var(0).sum()))
    within = sum(((x @ x.T / 4 + 1) ** 3).fill_diagonal_(0).sum() / (50 * 49) for x in (real, generated))
    assert scores["kernel_distance"] == pytest.approx(float(within - 2 * ((real @ generated.T / 4 + 1) ** 3).mean()))
    assert scores["inception_score"] == pytest.approx(3, abs=0.05)
    assert metrics.image_scores(real, real, 0 * logits, False)["inception_score"] == pytest.approx(1)


def test_coverage_is_the_share_of_real_images_with_a_generated_one_nearby():
    real = torch.arange(40.0).view(-1, 1).double() + 1000 * (torch.arange(40).view(-1, 1) >= 10)
    assert metrics.image_scores(real, real[:10].repeat(4, 1) + 0.1, None, False)["coverage"] == 0.25


def retrieval_scores(real, generated, embeddings):
    descriptions = retrieval.Descriptions.of_vectors(embeddings[:, None], np.zeros(len(embeddings), int))
    return retrieval.scores(real, generated, descriptions)


def test_words_describe_an_image_through_all_its_captions():
    descriptions = retrieval.Descriptions.of_words([["Red, red bird", "red"], ["青鳥"]], ["bird", "鳥"])
    assert descriptions.whole.tolist() == [[1, 0.5, 0, 0], [0, 0, 1, 1]]
    assert descriptions.asked.tolist() == [[0, 1, 0, 0], [0, 0, 0, 1]]


def test_retrieval_is_perfect_for_telling_features_and_at_chance_for_others():
    torch.manual_seed(0)
    embeddings = torch.randn(600, 30)
    telling, noise = embeddings.double() + 5, torch.randn(600, 30).double()
    scores = retrieval_scores(telling, noise + 5, embeddings.numpy())
    assert (scores.pop("caption_auc"), scores.pop("caption_auc_real")) == pytest.approx((0.5, 1), abs=0.04)
    assert scores == pytest.approx({"r_precision": 0.01, "r_precision_real": 1, "r_precision_chance": 0.01}, abs=0.01)
    # Features that could be memorised earn nothing, since each image is judged by a map that never saw it.
    wide = torch.randn(200, 300).double()
    assert retrieval_scores(wide, wide, embeddings[:200].numpy())["r_precision_real"] < 0.05


def test_a_repeated_caption_is_not_its_own_rival():
    embeddings = np.eye(4, dtype=np.float32)[np.arange(40) % 4]
    features = torch.from_numpy(embeddings).double()
    scores = retrieval_scores(features, features.roll(1, 0), embeddings)
    assert scores.items() >= {"r_precision": 0, "r_precision_real": 1, "r_precision_chance": 0.25}.items()
    assert retrieval_scores(features, features, 0 * embeddings) == {}


def test_a_model_scores_best_on_its_own_images(model, own_images):
    own = model.evaluate(own_images, EMBEDDINGS, extractor=Patches())
    other = model.evaluate(255 - own_images, EMBEDDINGS, extractor=Patches())
    assert own.keys() == IMAGE_KEYS | RETRIEVAL_KEYS and (own["extractor"], own["samples"]) == ("Patches", 70)
    assert abs(own["frechet_distance"]) < 1e-2 * other["frechet_distance"]
    assert own["kernel_distance"] < other["kernel_distance"]
    assert own["r_precision"] == pytest.approx(own["r_precision_real"], abs=0.05)
    assert own["r_precision"] > 10 * max(own["r_precision_chance"], other["r_precision"])


def test_the_seed_fixes_the_result_and_nothing_of_the_callers_changes(model, own_images):
    extractor, state = Patches(), torch.get_rng_state()
    data = pixelrs.Data(own_images, embeddings=EMBEDDINGS[:, None])
    first, again, other = (model.evaluate(data, extractor=extractor, n=10, seed=seed) for seed in (1, 1, 2))
    assert first == again != other and first["samples"] == 10
    assert extractor.training and torch.equal(torch.get_rng_state(), state)


def test_the_test_split_is_read_and_no_captions_means_no_retrieval():
    scores = random_model(embedding=None).evaluate("shapes", extractor=Patches())
    assert scores.keys() == IMAGE_KEYS and scores["samples"] == len(pixelrs.read_data("shapes", split="test").images)


def test_text_captions_are_used_and_unknown_ones_are_no_error(own_images):
    images, captions = own_images[:8], ["red", "blue"] * 4
    model = pixelrs.train_stackgan(images, captions, size=64, steps=1, device="cpu", progress=False)
    assert model.evaluate(images, [*captions[1:], "초록"], extractor=Patches())["r_precision_chance"] == 1 / 3
    with pytest.raises(ValueError, match="no captions"):
        model.evaluate(images, extractor=Patches())


def test_only_the_standard_inception_weights_earn_the_name_fid(model, own_images, monkeypatch):
    class Inception(nn.Module):
        def __init__(self, name, features):
            super().__init__()
            assert (name, features) == ("inception-v3-compat", ["2048", "logits_unbiased"])

        def forward(self, images):
            assert images.dtype == torch.uint8
            return (images.float().mean((2, 3)),) * 2

    def create_model(name, pretrained, create=timm.create_model, **_):
        assert pretrained
        return create("test_resnet", pretrained=False)

    monkeypatch.setattr(feature_extractor_inceptionv3, "FeatureExtractorInceptionV3", Inception)
    monkeypatch.setattr(timm, "create_model", create_model)
    standard = model.evaluate(own_images, EMBEDDINGS, extractor="inception", n=4)
    assert standard["extractor"] == "inception-v3-compat" and "fid" in standard and "frechet_distance" not in standard
    default = model.evaluate(own_images, EMBEDDINGS, n=4)
    assert default["extractor"] == "timm/vit_small_patch14_dinov2.lvd142m"
    assert default.keys() == IMAGE_KEYS | RETRIEVAL_KEYS | {"inception_score"}


@pytest.mark.parametrize("package", ["torchmetrics", "timm"])
def test_a_missing_package_names_the_extra(model, own_images, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"{package}.*'metrics' extra: pip install .*{package}"):
        model.evaluate(own_images, EMBEDDINGS)


@pytest.mark.parametrize(
    ("count", "options", "error", "message"),
    [
        (3, {}, ValueError, "at least 4"),
        (8, {"n": 2}, ValueError, "n must be at least 4"),
        (8, {"captions": None}, ValueError, "no embeddings"),
        (8, {"captions": ["red"] * 8}, ValueError, "no text encoder"),
        (8, {"captions": np.ones((8, 3))}, ValueError, r"\[N, 7\]"),
        (8, {"extractor": "no-such-model"}, ValueError, "neither 'inception' nor a timm model"),
        (8, {"extractor": 3}, TypeError, "extractor must be"),
        (8, {"extractor": nn.Identity()}, ValueError, r"features \[8,F\]"),
    ],
)
def test_bad_input_is_named(model, own_images, count, options, error, message):
    with pytest.raises(error, match=message):
        model.evaluate(own_images[:count], **{"captions": EMBEDDINGS[:count], "extractor": Patches()} | options)
