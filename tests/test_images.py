"""`Images`: an array to compute with, and a picture to look at."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from pixelrs import Images
from random_pixelcnn import random_pixelcnn


def pixels(count=6, height=3, width=4, channels=3):
    """Never white, which is the colour of a grid's gaps."""
    return np.random.default_rng(0).integers(255, size=(count, height, width, channels), dtype=np.uint8)


def test_it_acts_as_its_array():
    images = Images(pixels())
    assert (len(images), images.shape, np.asarray(images).dtype) == (6, (6, 3, 4, 3), np.uint8)
    assert "(6, 3, 4, 3)" in repr(images)
    assert np.asarray(images, np.float32).dtype == np.float32
    np.testing.assert_array_equal(list(images), pixels())
    np.array(images)[:] = 0
    np.testing.assert_array_equal(images, pixels())


@pytest.mark.parametrize("index", [slice(1, 4), slice(None, None, -1), [5, 0], np.arange(6) % 2 == 0])
def test_several_images_are_images_again(index):
    part = Images(pixels() % 4, levels=4)[index]
    assert (type(part), part.levels) == (Images, 4)
    np.testing.assert_array_equal(part, pixels()[index] % 4)


def test_one_image_is_an_array():
    np.testing.assert_array_equal(Images(pixels())[-1], pixels()[5], strict=True)
    with pytest.raises(IndexError):
        Images(pixels())[6]


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB")])
def test_to_pil_gives_one_picture_for_each_image(channels, mode):
    pictures = Images(pixels(channels=channels)).to_pil()
    assert [picture.mode for picture in pictures] == [mode] * 6
    np.testing.assert_array_equal([np.atleast_3d(picture) for picture in pictures], pixels(channels=channels))


def test_other_channel_counts_lie_side_by_side():
    (image,) = array = pixels(1, channels=2)
    np.testing.assert_array_equal(Images(array).to_pil()[0], np.hstack([image[..., 0], image[..., 1]]))


@pytest.mark.parametrize(
    ("levels", "values", "shown"),
    [(2, [0, 1], [0, 255]), (4, [0, 1, 2, 3], [0, 85, 170, 255]), (1021, [0, 400, 1020], [0, 100, 255])],
)
def test_pictures_stretch_the_levels_from_black_to_white(levels, values, shown):
    assert np.asarray(Images(np.reshape(values, (1, 1, -1, 1)), levels).grid()).tolist() == [shown]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(count=st.integers(1, 30), columns=st.none() | st.integers(1, 40), scale=st.integers(1, 3))
def test_a_grid_shows_every_image_once_in_reading_order(count, columns, scale):
    sheet = np.asarray(Images(pixels(count, channels=1)).grid(columns, scale=scale))
    is_ink = sheet != 255
    tiles = sheet[is_ink.any(1)][:, is_ink.any(0)][::scale, ::scale]
    across = tiles.shape[1] // 4
    tiles = tiles.reshape(-1, 3, across, 4).swapaxes(1, 2).reshape(-1, 3, 4, 1)
    np.testing.assert_array_equal(tiles[:count], pixels(count, channels=1))
    assert (tiles[count:] == 255).all()
    assert columns is None or across == min(columns, count)


def test_save_and_notebooks_show_the_grid(tmp_path):
    images = Images(pixels())
    images.save(tmp_path / "new" / "grid.png", 2, scale=2)
    images.save(str(tmp_path / "grid.JPG"))
    with Image.open(tmp_path / "new" / "grid.png") as png, Image.open(tmp_path / "grid.JPG") as jpeg:
        np.testing.assert_array_equal(png, images.grid(2, scale=2))
        assert jpeg.format == "JPEG"
    np.testing.assert_array_equal(Image.open(io.BytesIO(images._repr_png_())), images.grid())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda images: images.save("grid"), r"end it in \.png"),
        (lambda images: images.save("grid.npy"), r"end it in \.png"),
        (lambda images: images.grid(0), "columns"),
        (lambda images: images.grid(scale=0), "scale"),
        (lambda images: images[:0].grid(), "no images"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(Images(pixels()))


@pytest.mark.parametrize(("levels", "dtype"), [(4, np.uint8), (256, np.uint8), (257, np.int32)])
def test_models_take_back_the_images_that_they_return(levels, dtype):
    model = random_pixelcnn(condition="classes", levels=levels)
    images = model.sample(4, seed=0)
    array = np.array(images)
    assert (array.dtype, images.levels) == (dtype, levels)
    np.testing.assert_array_equal(model.log_prob(images[::-1], 0), model.log_prob(array[::-1].copy(), 0))
    np.testing.assert_array_equal(model.classify(images), model.classify(array))
    np.testing.assert_array_equal(model.complete(images, np.ones((5, 7), bool), 0), array)


def test_each_image_gets_a_file_and_none_is_overwritten(tmp_path):
    images = Images(np.arange(3 * 4 * 5 * 3, dtype=np.uint8).reshape(3, 4, 5, 3))
    paths = images.save_each(tmp_path / "new") + images[:1].save_each(tmp_path / "new")
    assert paths == sorted((tmp_path / "new").iterdir())
    np.testing.assert_array_equal([Image.open(path) for path in paths], np.asarray(images)[[0, 1, 2, 0]])


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_has_a_frame_for_each_image(suffix, tmp_path):
    greys = np.array([0, 120, 240], np.uint8)
    Images(np.tile(greys[:, None, None, None], (1, 4, 5, 3))).save_animation(tmp_path / f"a.{suffix}", scale=2)
    with Image.open(tmp_path / f"a.{suffix}") as animation:
        frames = [np.asarray(frame.convert("L")) for frame in ImageSequence.Iterator(animation)]
    np.testing.assert_allclose(frames, np.tile(greys[:, None, None], (1, 8, 10)), atol=3)


def test_an_animation_needs_a_format_that_moves(tmp_path):
    with pytest.raises(ValueError, match=r"end it in \.gif"):
        Images(np.zeros((2, 4, 4, 3), np.uint8)).save_animation(tmp_path / "a.jpg")
