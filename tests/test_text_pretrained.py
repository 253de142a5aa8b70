"""The sentence-transformers route, with a stand-in for the package."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import pixelrs
from pixelrs.stackgan import pretrained

MEANINGS = {"red": 0, "빨간": 0, "blue": 1, "파란": 1, pretrained._PROBE: 2}


class SentenceTransformer:
    """Bilingual: a word and its translation have one embedding."""

    def __init__(self, name, **options):
        assert not options.get("trust_remote_code")
        self.tokenizer = SimpleNamespace(name_or_path=name)

    def encode(self, captions, normalize_embeddings, show_progress_bar):
        return np.eye(5)[[MEANINGS[caption] for caption in captions]] * (1 if normalize_embeddings else 9)


def forget_models():
    pretrained._ADOPTED.clear()
    pretrained._load.cache_clear()


@pytest.fixture(autouse=True)
def package(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=SentenceTransformer))
    yield
    forget_models()


def train(text_encoder):
    images = np.random.default_rng(0).integers(0, 256, (4, 64, 64, 3), dtype=np.uint8)
    captions = ["red", "blue"] * 2
    return pixelrs.train_stackgan(images, captions, size=64, text_encoder=text_encoder, steps=1, device="cpu")


@pytest.mark.parametrize("given", ["owner/model", SentenceTransformer("owner/model")], ids=["name", "object"])
def test_a_saved_model_reopens_its_encoder_and_answers_another_language(given, tmp_path, monkeypatch):
    train(given).save(tmp_path / "model.safetensors")
    forget_models()
    model = pixelrs.load(tmp_path / "model.safetensors", device="cpu")
    assert model.config["text"] == {"kind": "pretrained", "name": "owner/model", "probe": [0, 0, 1, 0, 0], "size": 5}
    red, korean, blue, embedded = (model.sample(caption, seed=0) for caption in ("red", "빨간", "blue", np.eye(5)[0]))
    np.testing.assert_array_equal(korean, red)
    np.testing.assert_array_equal(embedded, red)
    assert not np.array_equal(blue, red)

    forget_models()
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ImportError, match=r"owner/model.*pip install"):
        model.sample("red")


def test_other_weights_under_the_same_name_are_refused():
    tuned = SentenceTransformer("owner/model")
    tuned.encode = lambda captions, **_: np.eye(5)[[4 - MEANINGS[caption] // 2 for caption in captions]]
    model = train(tuned)
    model.sample("red")
    forget_models()
    with pytest.raises(ValueError, match="not the text encoder"):
        model.sample("red")


def test_an_object_that_is_no_encoder_is_refused():
    with pytest.raises(TypeError, match=r"text_encoder must be .* not int"):
        train(3)


def test_a_path_opens_our_own_encoder_and_a_mistyped_one_is_not_taken_for_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoder = pixelrs.train_text_encoder("shapes", arch="word-cnn", steps=1, batch_size=2, out="runs/text")
    assert train("runs/text").text_encoder.config == encoder.config
    with pytest.raises(FileNotFoundError, match="no text encoder at runs/txet"):
        train("runs/txet")
