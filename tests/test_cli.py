import inspect
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import pixelrs
from pixelrs import cli, loading
from tiny_runs import weights

TRAINERS = {
    "pixelcnn": pixelrs.train_pixelcnn,
    "autoencoder": pixelrs.train_autoencoder,
    "text-encoder": pixelrs.train_text_encoder,
    "stackgan": pixelrs.train_stackgan,
}
QUICK = "--steps 2 --batch-size 2 --device cpu"
TINY = "--channels 12 --layers 1 --size 6x8"


def invoke(line):
    return CliRunner().invoke(cli.main, shlex.split(line), catch_exceptions=False)


def run(line):
    result = invoke(line)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


def assert_shows(file, images, columns=None):
    with Image.open(file) as picture:
        np.testing.assert_array_equal(picture, images.grid(columns))


@pytest.fixture(scope="module", autouse=True)
def _models(tmp_path_factory):
    """A working folder with `pictures` in class folders, and a run folder named after each kind of model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cli"))
        data = pixelrs.read_data("shapes", split="test")
        for index in range(12):
            file = Path("pictures", data.labels[index], f"{index}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(data.images[index]).save(file)
            file.with_suffix(".txt").write_text(data.captions[index][0])
        options = [
            f"{TINY} --dilations 1,2 --flip --validation 0.25",
            TINY,
            "",
            "--size 64 --text-encoder text-encoder",
        ]
        for kind, extra in zip(TRAINERS, options, strict=True):
            assert run(f"train {kind} pictures {QUICK} {extra} --out {kind}") == kind
        yield


@pytest.mark.parametrize("kind", TRAINERS)
def test_every_option_has_help_and_the_default_of_the_function(kind):
    command = cli.train.commands[kind]
    defaults = {name: each.default for name, each in inspect.signature(TRAINERS[kind]).parameters.items()}
    del defaults["callback"]
    assert command.make_context(kind, ["shapes"]).params == defaults | {"data": "shapes"}
    assert [option.name for option in command.params[1:] if not option.help] == []
    assert "--minutes FLOAT" in run(f"train {kind} --help")


def test_the_command_is_the_python_call():
    options = {"channels": 12, "layers": 1, "size": (6, 8), "dilations": [1, 2], "flip": True, "validation": 0.25}
    model = pixelrs.train_pixelcnn("pictures", steps=2, batch_size=2, device="cpu", **options)
    assert weights(model) == weights(pixelrs.load("pixelcnn"))
    assert weights(pixelrs.load("stackgan").text_encoder) == weights(pixelrs.load("text-encoder"))


@pytest.mark.parametrize(
    ("condition", "kind"),
    [("none", "none"), ("codes.npy", "vector"), ("ab.txt", "classes"), ("text-encoder", "caption")],
)
def test_conditions_come_from_files(condition, kind):
    np.save("codes.npy", np.ones((12, 3), np.float32))
    Path("ab.txt").write_text("a\nb\n" * 6)
    folder = run(f"train pixelcnn pictures {QUICK} {TINY} --condition {condition}")
    model = pixelrs.load(folder)
    assert Path(folder).parent == Path("runs")
    assert model.config["condition"]["kind"] == kind
    assert model.classes == (["a", "b"] if kind == "classes" else [])
    asked = {"classes": "--label b", "caption": "--caption 'a red circle'"}.get(kind, "")
    assert invoke(f"sample {folder} {asked} -o drawn.png").exit_code == (1 if kind == "vector" else 0)


def test_a_pixelcnn_draws_its_labels():
    model = pixelrs.load("pixelcnn")
    assert run("sample pixelcnn --label cross --label circle -n 3 --seed 1 --top-k 5 -o new/a.png") == "new/a.png"
    assert_shows("new/a.png", model.sample(None, ["cross"] * 3 + ["circle"] * 3, seed=1, top_k=5), 3)
    run("sample pixelcnn/model.safetensors --seed 1 -o a.png")
    assert_shows("a.png", model.sample(seed=1))


@pytest.mark.parametrize("named", ["stackgan", ""])
def test_a_stackgan_draws_its_caption_and_is_the_default(named, monkeypatch):
    model = pixelrs.load("stackgan")
    if not named:
        monkeypatch.setattr(loading, "bundled", lambda _: model)
    run(f"sample {named} --caption 'a red circle' -n 2 --seed 3 -o b.png")
    assert_shows("b.png", model.sample("a red circle", n=2, seed=3))


def test_a_stackgan_draws_files_stages_and_walks():
    model = pixelrs.load("stackgan")
    run("sample stackgan --caption 'a red circle' -n 2 --seed 3 --truncation 0.5 -o each/")
    for index, image in enumerate(model.sample("a red circle", n=2, seed=3, truncation=0.5)):
        assert_shows(f"each/{index:05}.png", pixelrs.Images(image[None]))
    run("sample flowers --caption 'red petals' --stages --seed 3 -o stages.png")
    assert_shows("stages.png", pixelrs.load("flowers").stages("red petals", seed=3))
    run("sample --caption 'red petals' --caption 'white petals' --walk 3 --seed 3 -o walk.png")
    with Image.open("walk.png") as walk:
        assert walk.n_frames == 6
        walk.seek(3)
        assert np.abs(np.asarray(walk, int) - pixelrs.sample_stackgan("white petals", seed=3)[0]).mean() < 0.5


def test_evaluate_prints_the_scores_of_the_model():
    assert json.loads(run("evaluate pixelcnn pictures")) == {
        "bits_per_dim": pixelrs.load("pixelcnn").bits_per_dim("pictures")
    }
    assert json.loads(run("evaluate autoencoder pictures")) == pixelrs.load("autoencoder").evaluate("pictures")


def test_evaluate_scores_a_stackgan():
    assert json.loads(run("evaluate stackgan pictures")) == pytest.approx(pixelrs.load("stackgan").evaluate("pictures"))


@pytest.mark.parametrize("kind", TRAINERS)
def test_info_describes_the_model(kind):
    lines = run(f"info {kind}").splitlines()
    assert lines[:2] == [f"kind: {kind}", f"parameters: {pixelrs.load(kind).parameter_count:,}"]
    assert "training:" in lines


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("train pixelcnn absent", 1, "not a file, a folder or a built-in set"),
        ("train pixelcnn pictures --steps 1 --minutes 1", 1, "one budget"),
        ("train pixelcnn pictures --arch tall", 1, "'gated'"),
        ("train pixelcnn pictures --size big", 2, "SIDE|HxW"),
        ("train pixelcnn pictures --condition absent.npy", 2, "absent.npy"),
        ("train pixelcnn pictures --steps 1 --out pictures", 1, "not a run folder"),
        ("train pixelcnn pictures --steps 1 --out pixelcnn", 1, "different run"),
        ("sample pixelcnn --label star -o c.png", 1, "unknown label 'star'"),
        ("sample pixelcnn --caption red -o c.png", 2, "no --caption"),
        ("sample pixelcnn --stage 0 -o c.png", 2, "no --stage"),
        ("sample pixelcnn -o c", 1, "end it in .png"),
        ("sample stackgan -o c.png", 2, "pass --caption"),
        ("sample stackgan --label 1 -o c.png", 2, "no --label"),
        ("sample autoencoder -o c.png", 1, "only a pixelcnn or a stackgan"),
        ("evaluate text-encoder pictures", 1, "--validation"),
        ("info absent", 1, "absent"),
        ("info pixelcnn/loss.png", 1, "cannot load"),
    ],
)
def test_an_error_is_a_message(line, code, message):
    result = invoke(line)
    assert result.exit_code == code
    assert message in result.stderr
    assert "To resume" not in result.stderr
    assert not result.stdout


@pytest.mark.usefixtures("default_interrupt")
def test_ctrl_c_says_how_to_resume():
    line = f"train pixelcnn pictures {TINY} --steps 1000000000 --batch-size 2 --device cpu --out 'my run'"
    with subprocess.Popen([sys.executable, "-m", "pixelrs", *shlex.split(line)], stderr=subprocess.PIPE) as process:
        try:
            shown = b""
            while shown.count(b"%|") < 2 and (more := os.read(process.stderr.fileno(), 4096)):  # the bar has moved
                shown += more
            process.send_signal(signal.SIGINT)
            shown = (shown + process.communicate(timeout=120)[1]).decode()
        finally:
            process.kill()
    assert process.returncode == 130, shown
    assert "training in my run" in shown
    assert "To resume, repeat the command with --out 'my run'" in shown
    assert "Stopped; saved at step" in shown
    assert "Traceback" not in shown
    assert Path("my run/state.safetensors").exists()
