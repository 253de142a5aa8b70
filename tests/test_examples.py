import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
PRINTED = {
    "autoencoder": r"(bottleneck 100?: test bits/dim [\d.]+ with the right codes, [\d.]+ with shuffled codes\n){2}",
    "conditional_digits": r"test bits/dim: \d\S+\naccuracy of the likeliest class: [01]\.\d",
    "find_noise": r"squared error of the best search: \d",
    "joint_encoder": r"test bits/dim: [\d.]+ with its own code",
    "vq_vae_prior": r"nats of an image's codes: \d",
    "token_prior": r"bits per token: \d",
    "find_defects": r"scratch: AUROC [01]\.\d+, \d+% found",
}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_and_draws(example, tmp_path, capsys):
    out = tmp_path / "picture.png"
    arguments = ["shapes", "--minutes", "0.0005", "--out", str(out)]
    if example.stem == "find_defects":
        arguments += ["--size", "32"]
    elif example.stem != "find_noise":
        arguments += ["--size", "8"]
    runpy.run_path(str(example))["main"](arguments)
    assert re.search(PRINTED.get(example.stem, "picture.png: "), capsys.readouterr().out)
    with Image.open(out) as picture:
        assert len(np.unique(picture)) > 3


def test_auroc_counts_ordered_pairs_and_halves_ties():
    auroc = runpy.run_path(str(EXAMPLES[0].with_name("find_defects.py")))["auroc"]
    assert auroc(np.array([3.0, 2.0]), np.array([1.0, 2.0])) == 3.5 / 4
