"""Conditions whose numbers do not mean what float32 would make of them."""

import numpy as np
import pytest
import torch

import pixelrs
from random_pixelcnn import QUIET

CALL = {"channels": 16, "layers": 1, "steps": 150, "validation": False, **QUIET}
RNG = np.random.default_rng(0)
COARSE = RNG.integers(0, 40, (120, 2, 3))
LABELS = np.arange(120) % 2
TOKENS = np.stack([RNG.permutation(40) % 8, RNG.permutation(40) % 8 + 8])  # by class and coarse token


def enlarged(grids):
    return grids.repeat(2, 1).repeat(2, 2)


@pytest.mark.parametrize("offset", [0, -5])
def test_a_coarse_grid_of_categories_is_embedded(offset):
    fine = enlarged(TOKENS[0, COARSE])
    model = pixelrs.train_pixelcnn(fine[:100], COARSE[:100] + offset, **CALL)
    drawn = model.sample(condition=COARSE[100:] + offset, temperature=0)
    assert (np.asarray(drawn)[..., 0] == fine[100:]).mean() > 0.98
    np.testing.assert_array_equal(model.log_prob(fine, COARSE), model.log_prob(fine, enlarged(COARSE)))
    assert np.isfinite(model.log_prob(fine[:1], COARSE[0] + 1000)).all()


def test_a_grid_can_come_with_a_class(tmp_path):
    fine, names = enlarged(TOKENS[LABELS[:, None, None], COARSE]), np.array(["cat", "dog"])[LABELS]
    options = CALL | {"channels": 32, "layers": 2, "steps": 600, "validation": 0.1}
    pixelrs.train_pixelcnn(fine[:100], (COARSE[:100], names[:100]), out=tmp_path, **options)
    model = pixelrs.load(tmp_path, device="cpu")
    assert model.classes == ["cat", "dog"] and list((tmp_path / "samples").iterdir())
    drawn = model.sample(condition=(names[100:], COARSE[100:]), temperature=0)
    assert (np.asarray(drawn)[..., 0] == fine[100:]).mean() > 0.9
    from_module = model.to_torch().log_prob(torch.from_numpy(fine[:4, ..., None]), (COARSE[:4], "dog"))
    np.testing.assert_allclose(from_module.detach(), model.log_prob(fine[:4], (COARSE[:4], "dog")), atol=1e-3)
    with pytest.raises(ValueError, match=r"condition=\(map, label\)"):
        model.sample(condition=COARSE)


@pytest.mark.parametrize("shape", [(2,), (4, 6, 1)])
@pytest.mark.parametrize(
    "values", [1.7e9 + 60.0 * LABELS, 1_700_000_000_000_000 + LABELS, 1e-30 * LABELS, 1e60 * LABELS]
)
def test_measurements_in_any_units_stay_apart(tmp_path, values, shape):
    images = np.broadcast_to(LABELS[:, None, None, None], (120, 4, 6, 1))
    conditions = np.broadcast_to(values.reshape(-1, *[1] * len(shape)), (120, *shape))
    pixelrs.train_pixelcnn(images, conditions, out=tmp_path, **CALL | {"steps": 300})
    model = pixelrs.load(tmp_path, device="cpu")
    np.testing.assert_array_equal(model.sample(condition=conditions[:4], temperature=0), images[:4])
    tensors = [torch.from_numpy(each[:4].copy()) for each in (images, conditions)]
    np.testing.assert_allclose(model.to_torch().log_prob(*tensors).detach(), model.log_prob(*tensors), atol=1e-4)
