"""A PixelCNN is a probability distribution, and each value sees exactly the values that it should."""

import itertools

import numpy as np
import pytest

from random_pixelcnn import (
    ARCHS,
    CONDITIONS,
    HEADS,
    altered,
    arrays_of,
    random_conditions,
    random_images,
    random_pixelcnn,
    rows,
)

ROUNDING = 1e-5
RED, BLUE, GREY, WHITE = (220, 40, 40), (40, 100, 200), (190, 190, 190), (255, 255, 255)


def with_each_value_changed(image, step, levels):
    """Copy `k` of `image` has `step` added to sub-pixel `k`."""
    return (image + step * np.eye(image.size, dtype=int).reshape(-1, *image.shape)) % levels


def every_image(shape, levels):
    return np.indices([levels] * int(np.prod(shape))).reshape(*shape, -1).transpose(3, 0, 1, 2)


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_no_value_moves_its_own_or_an_earlier_prediction(arch, head, condition):
    model = random_pixelcnn(arch, head, condition, (5, 7, 3), levels=3)
    (image,), given = random_images(model, 1), random_conditions(model, 1)
    batch = np.concatenate([with_each_value_changed(image, step, 3) for step in range(3)])
    # [step, changed sub-pixel, scored sub-pixel]
    scores = model.log_prob(batch, given, per_pixel=True).reshape(3, 105, 105)
    moved = np.abs(scores - scores[0]).max(0)
    assert np.tril(moved, -1).max() < ROUNDING
    # The three values of a sub-pixel are scored by one and the same distribution.
    np.testing.assert_allclose(np.exp(scores.diagonal(0, 1, 2)).sum(0), 1, atol=ROUNDING)
    assert (np.triu(moved, 1).max(1) > ROUNDING).mean() > 0.9


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_each_colour_sees_the_earlier_colours_of_its_pixel(arch, head):
    model = random_pixelcnn(arch, head, shape=(1, 1, 3), levels=3, channels=24, head_channels=24)
    scores = model.log_prob(every_image((1, 1, 3), 3), per_pixel=True).reshape(3, 3, 3, 3)
    sees = [[np.ptp(scores[..., colour], axis=other).max() > ROUNDING for other in range(3)] for colour in range(3)]
    np.testing.assert_array_equal(sees, np.tri(3, dtype=bool))


@pytest.mark.parametrize("condition", CONDITIONS[1:])
@pytest.mark.parametrize("arch", ARCHS)
def test_the_condition_reaches_every_pixel(arch, condition):
    model = random_pixelcnn(arch, condition=condition)
    images, conditions = random_images(model, 2), random_conditions(model, 2)
    first, second = (model.log_prob(images, rows(conditions, k), per_pixel=True) for k in range(2))
    assert (np.abs(first - second).max((0, 3)) > ROUNDING).all()


def influence_on(model, y, x):
    """`[H,W]`: which other pixels of a grey image move the prediction at (y, x)."""
    moved = np.zeros(model.shape[:2], bool)
    for image in random_images(model, 3):
        batch = np.concatenate([image[None], with_each_value_changed(image, 2, 4)])
        scores = model.log_prob(batch, per_pixel=True)[:, y, x, 0]
        moved |= (np.abs(scores[1:] - scores[0]) > ROUNDING).reshape(moved.shape)
    moved[y, x] = False
    return moved


def coloured(picture, colour):
    return (np.asarray(picture)[0] == colour).all(2)


@pytest.mark.parametrize(("arch", "first_reach"), [("gated", 3), ("masked", 3), ("single-stack", 1)])
def test_only_gated_has_no_blind_spot(arch, first_reach):
    model = random_pixelcnn(arch, shape=(9, 13, 1), channels=16, dilations=[1])
    dy, dx = np.mgrid[-7:2, -6:7]
    reach = 2 if arch == "single-stack" else 5
    earlier = (dy < 0) | ((dy == 0) & (dx < 0))
    in_range = earlier & (np.maximum(-dy, abs(dx)) <= reach)
    # After the first layer, a single stack gains one column to the right only by going one row up.
    blind_spot = in_range & (dx > first_reach - 1 - dy) & (arch != "gated")
    assert blind_spot.any() == (arch != "gated")
    np.testing.assert_array_equal(influence_on(model, 7, 6), in_range & ~blind_spot)

    picture = model.receptive_field(7, 6)
    np.testing.assert_array_equal(coloured(picture, BLUE), in_range & ~blind_spot)
    np.testing.assert_array_equal(coloured(picture, GREY), blind_spot | (earlier & ~in_range))
    np.testing.assert_array_equal(coloured(picture, RED), (dy == 0) & (dx == 0))
    assert coloured(picture, WHITE).sum() == 6 + 13


@pytest.mark.parametrize("site", [(0, 0), (0, 8), (6, 0), (7, 10)])
@pytest.mark.parametrize("head", ["softmax", "residual"])
@pytest.mark.parametrize("arch", ARCHS)
def test_the_receptive_field_picture_is_right_at_edges_and_with_dilation(arch, head, site):
    model = random_pixelcnn(arch, head, shape=(8, 11, 1), channels=16, dilations=[1, 3])
    drawn, measured = coloured(model.receptive_field(*site), BLUE), influence_on(model, *site)
    # At its far corners, a pixel acts only through another's contrast, which may move the score by less than rounding.
    assert not (measured & ~drawn).any() and (drawn & ~measured).sum() <= (2 if head == "residual" else 0)


@pytest.mark.parametrize(("shape", "levels"), [((3, 3, 1), 2), ((1, 2, 3), 3), ((2, 2, 2), 2)])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_all_images_have_a_total_probability_of_one(arch, head, shape, levels):
    model = random_pixelcnn(arch, head, "classes", shape, levels=levels)
    assert np.exp(model.log_prob(every_image(shape, levels), 1)).sum() == pytest.approx(1, abs=ROUNDING)


@pytest.mark.parametrize(("levels", "colours"), [(2, 3), (32, 2), (256, 1)])
def test_the_logistic_head_sums_to_one_at_extreme_scales_and_means(levels, colours):
    model = random_pixelcnn(head="logistic", shape=(1, 1, colours), levels=levels)
    for log_scale, mean in itertools.product([-100, -7, -3, 0, 7, 30, 100], [-30, -1, 0, 0.9, 30]):
        bias = arrays_of(model._checkpoint)["head.bias"].reshape(-1, 3)
        bias[1 : 1 + colours] += mean
        bias[1 + colours : 1 + 2 * colours] += log_scale
        scores = altered(model, {"head.bias": bias.ravel()}).log_prob(every_image(model.shape, levels))
        assert np.isfinite(scores).all(), (log_scale, mean)
        assert np.exp(scores).sum() == pytest.approx(1, abs=2e-4), (log_scale, mean)
