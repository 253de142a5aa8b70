"""`callback=` sees each row of the history with the model so far."""

import pytest

import pixelrs
from tiny_runs import IMAGES, train, weights


def test_it_sees_each_whole_row_once_and_changes_nothing(tmp_path):
    seen = []
    model = train(tmp_path / "a", steps=25, validation=0.2, callback=lambda row, model: seen.append((row, model)))
    rows = [{name: value for name, value in row.items() if not name.startswith("best_")} for row in model.history]
    assert [row for row, _ in seen] == rows
    assert "validation_bits_per_dim" in seen[-1][0]
    assert seen[0][1].bits_per_dim(IMAGES) != seen[-1][1].bits_per_dim(IMAGES)
    assert weights(model) == weights(train(tmp_path / "b", steps=25, validation=0.2))


@pytest.mark.parametrize("step", [4, 5], ids=["between validations", "at a validation"])
def test_an_error_in_it_loses_no_step(tmp_path, step):
    def fail(row, _):
        if row["step"] == step:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        train(tmp_path / "a", steps=50, callback=fail)
    steps = []
    resumed = train(tmp_path / "a", steps=50, callback=lambda row, _: steps.append(row["step"]))
    assert steps[0] == step + 1
    assert weights(resumed) == weights(train(tmp_path / "b", steps=50))


def test_it_sees_only_models_of_the_kind_that_the_call_returns(tmp_path):
    kinds = set()
    data = pixelrs.Data(IMAGES.repeat(4, 1).repeat(4, 2), captions=[["a dot"], ["a line"]] * 10)
    train(tmp_path, data, steps=8, callback=lambda _, model: kinds.add(type(model)))
    assert kinds == {pixelrs.PixelCNN}
