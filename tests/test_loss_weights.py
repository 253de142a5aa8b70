"""`weights=` scales each image's share of a PixelCNN's loss."""

import numpy as np
import pytest

from tiny_runs import train, weights

IMAGES = np.repeat([0, 3], 10).astype(np.uint8)[:, None, None] * np.ones((4, 4), np.uint8)


@pytest.mark.parametrize("validation", [None, 0.2])
@pytest.mark.parametrize("share", [0.1, 0.9])
def test_the_model_learns_the_weighted_distribution(tmp_path, share, validation):
    given = np.repeat([share, 1 - share], 10)
    model = train(tmp_path, IMAGES, weights=given, steps=150, batch_size=20, lr=0.02, validation=validation)
    assert np.exp(model.log_prob(IMAGES[:1])[0]) == pytest.approx(share, abs=0.1)


def test_only_ratios_count(tmp_path):
    given = np.arange(20.0)
    first, second = (train(tmp_path / str(unit), weights=given * unit, steps=3) for unit in (1, 64))
    assert weights(first) == weights(second)
    with pytest.raises(ValueError, match=r"different run.*weights"):
        train(tmp_path / "1", weights=given[::-1], steps=3)


@pytest.mark.parametrize("given", [[1] * 19, [0] * 20, [-1] + [1] * 19, [np.nan] + [1] * 19, np.ones((20, 2))])
def test_bad_weights_are_refused_before_anything_is_written(tmp_path, given):
    with pytest.raises(ValueError, match="weights must be"):
        train(tmp_path / "run", weights=given, steps=1)
    assert not (tmp_path / "run").exists()
