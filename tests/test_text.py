"""The text encoders: parity with plain PyTorch, training and bad input."""

from itertools import product

import numpy as np
import pytest
import safetensors.torch
import torch

import pixelrs
from pixelrs import _native
from pixelrs.text import ARCHS
from reference import text as reference

WORDS = ["a", "red", "blue", "bird", "with", "wings", "빨간", "새"]
SENTENCE = "a red bird with blue wings"
# Lengths on each side of every pooling boundary, and unknown words and characters.
# Of every length, and each with a known word.
CAPTIONS = [f"새{SENTENCE[1:end]}".strip() for end in range(1, 21)]
CAPTIONS += ["빨간 새", "a fuzzy bird", " ".join([SENTENCE] * 4)]
QUIET = {"device": "cpu", "progress": False}


def random_pair(arch, layers=1):
    config = {
        "arch": arch,
        "vocabulary": {"characters": "".join(dict.fromkeys(" ".join(WORDS))), "words": WORDS},
        "widths": [5, 18, 11, 13],
        "recurrent_layers": layers if arch.endswith("rnn") else 0,
        "size": 6,
    }
    torch.manual_seed(0)
    plain = reference.encoder_for(config)
    for weights in plain.parameters():
        torch.nn.init.normal_(weights, 0.0, 0.3)
    checkpoint = _native.Checkpoint(pixelrs.TextEncoder.KIND, config, plain.native_arrays())
    return pixelrs.TextEncoder(checkpoint, None), plain


@pytest.mark.parametrize(("arch", "layers"), [*((arch, 1) for arch in ARCHS), ("char-cnn-rnn", 2)])
def test_embeddings_match_the_reference_alone_and_in_a_padded_batch(arch, layers):
    model, plain = random_pair(arch, layers)
    with torch.no_grad():
        expected = torch.stack([plain(caption) for caption in CAPTIONS]).numpy()
    assert expected.std(axis=0).mean() > 0.01
    np.testing.assert_allclose(model.encode(CAPTIONS), expected, atol=1e-5)
    np.testing.assert_allclose([model.encode(caption)[0] for caption in CAPTIONS], expected, atol=1e-5)


@pytest.mark.parametrize(("arch", "recipe"), [*product(ARCHS[1:], ["fast", "paper"]), ("bag-of-bigrams", "fast")])
def test_a_training_step_has_the_reference_loss_and_gradients(arch, recipe, tmp_path):
    (model, plain), captions = random_pair(arch), CAPTIONS[-5:]
    # Flat colours, which no crop or flip can change. They are cropped from 19 pixels to 16.
    colours = torch.randint(256, (len(captions), 3, 1, 1))
    images = colours.permute(0, 2, 3, 1).repeat(1, 19, 19, 1).byte().numpy()
    run = {"seed": 0, "cuda": None, "precision": "fp32", "batch_size": len(captions), "lr": None, "budget": None}
    options, data = {"arch": arch, "recipe": recipe}, {"images": images, "conditions": captions}
    trainer = _native.Trainer("text-encoder", run=run, options=options, data=data, start=model._checkpoint)
    trainer.save_state(tmp_path / "state", {})
    state = safetensors.torch.load_file(tmp_path / "state")
    inputs = trainer.next_inputs()

    features = None
    if arch != "bag-of-bigrams":
        x = colours[inputs["images"]].expand(-1, -1, 16, 16) / 127.5 - 1
        for conv in ("network1.image.convs.0", "network1.image.convs.1"):
            x = torch.conv2d(x, state[f"{conv}.weight"].permute(3, 2, 0, 1), state[f"{conv}.bias"], 2, 1).relu()
        features = x.mean((2, 3)) @ state["network1.image.linear.weight"] + state["network1.image.linear.bias"]
    texts = torch.stack([plain.unnormalised(tokens[tokens > 0]) for tokens in inputs["tokens"]])
    loss = reference.joint_embedding_loss(recipe, features, texts)
    loss.backward()

    (found,) = trainer.gradients()
    assert trainer.take_metrics()["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, expected in plain.native_arrays(lambda weights: weights.grad).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-4 * np.abs(expected).max() + 1e-6, err_msg=name)


def test_long_lists_keep_their_order():
    model, _ = random_pair("word-cnn")
    np.testing.assert_allclose(model.encode(CAPTIONS * 13), np.tile(model.encode(CAPTIONS), (13, 1)), atol=1e-5)


@pytest.mark.parametrize("arch", ["char-cnn", "word-cnn"])
def test_case_punctuation_and_unicode_form_make_no_difference(arch):
    model, _ = random_pair(arch)
    decomposed = "\u1109\u1162"
    np.testing.assert_array_equal(model.encode(f"A  RED, bird! {decomposed}"), model.encode("a red bird 새"))


@pytest.mark.parametrize(
    ("caption", "error", "message"),
    [
        ("grüner Vogel", ValueError, "knows no word of .*grüner Vogel.*red, blue"),
        (["a bird", "?!"], ValueError, r"knows no word of .*\?!"),
        (" ", ValueError, "empty"),
        ([], ValueError, "empty"),
        ("a " * 2000, ValueError, "characters long"),
        (["a bird", 3], TypeError, "must be a string"),
    ],
    ids=["unknown", "one unknown", "blank", "no captions", "too long", "not text"],
)
def test_a_bad_caption_is_an_error(caption, error, message):
    with pytest.raises(error, match=message):
        random_pair("char-cnn-rnn")[0].encode(caption)


@pytest.fixture(scope="module")
def colours():
    """Red and blue images. Two captions that differ in all but the colour go with each."""
    images = np.random.default_rng(0).integers(0, 60, (8, 38, 38, 3), dtype=np.uint8)
    images[::2, ..., 0] += 190
    images[1::2, ..., 2] += 190
    return images, [[f"{name} bird", f"wings of {name}"] for name in ("red", "blue")] * 4


@pytest.mark.parametrize("arch", ARCHS)
def test_training_brings_together_the_captions_of_like_images(colours, arch, tmp_path):
    model = pixelrs.train_text_encoder(*colours, arch=arch, steps=60, **QUIET)
    red, also_red, blue = model.encode(["red bird", "wings of red", "blue bird"])
    assert red @ also_red > red @ blue + 0.5
    model.save(tmp_path / "encoder.safetensors")
    loaded = pixelrs.load(tmp_path / "encoder.safetensors", device="cpu")
    np.testing.assert_allclose(loaded.encode("red bird")[0], red, atol=1e-5)


def test_the_default_encoder_tells_word_orders_apart_and_understands_short_prompts():
    names = ["red", "green", "blue"]
    captions = [f"a {shape} square on a {ground} ground" for shape in names for ground in names if shape != ground]
    model = pixelrs.train_text_encoder(np.zeros((6, 38, 38, 3), np.uint8), captions, steps=400, **QUIET)
    prompts = [caption.removeprefix("a ").replace("on a", "on") for caption in captions]
    assert (model.encode(prompts) @ model.encode(captions).T).argmax(1).tolist() == list(range(6))


@pytest.mark.parametrize("arch", ["bag-of-bigrams", "char-cnn"])
def test_fine_tuning_learns_new_words_and_keeps_the_old(colours, arch):
    start = pixelrs.train_text_encoder(*colours, arch=arch, steps=20, **QUIET)
    model = pixelrs.train_text_encoder(colours[0], ["빨간 bird", "파란 bird"] * 4, start=start, steps=40, **QUIET)
    assert np.dot(*model.encode(["빨간 bird", "파란 bird"])) < 0.8
    barely = pixelrs.train_text_encoder(colours[0], ["빨간", "파란"] * 4, start=start, steps=1, lr=1e-9, **QUIET)
    np.testing.assert_allclose(barely.encode("wings of red"), start.encode("wings of red"), atol=1e-5)


def test_the_paper_recipe_has_the_published_sizes(colours):
    model = pixelrs.train_text_encoder(*colours, recipe="paper", layers=2, steps=1, **QUIET)
    assert (model.config["widths"][1:], model.config["recurrent_layers"]) == ([384, 512, 512], 2)
    assert model.encode("red bird").shape == (1, 1024)


def test_bad_training_input_is_an_error(colours):
    images, captions = colours
    for given, options, message in [
        (None, {}, "no captions"),
        (captions[:3], {}, "3.*8|8.*3"),
        (["?!"] * 8, {}, "no words"),
        (captions, {"arch": "bert"}, "arch must be one of"),
        (captions, {"arch": "char-cnn", "layers": 2}, "layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            pixelrs.train_text_encoder(images, given, steps=1, **options, **QUIET)
