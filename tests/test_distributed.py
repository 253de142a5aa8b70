"""Two local processes under torchrun."""

import os
import subprocess
import sys

import numpy as np
import pytest

import pixelrs

# Five images split unevenly. Adam-like updates magnify rounding, so the run is short.
CALL = {"size": 8, "channels": 6, "layers": 2, "steps": 12, "batch_size": 5, "precision": "fp32", "device": "cpu"}

SCRIPT = f"""
import os, signal, sys
import pixelrs, torch
from pixelrs._training import data_parallel, folder, loop

rank, is_first_try = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)  # it differs between nodes, and can stay the same on one
if rank:
    folder.RunFolder.path = lambda self: sys.exit("only the first process may touch the run folder")
loop._SAVE_SECONDS = 0
loop._Loop.report = lambda self, model: None

unbroken = pixelrs.train_pixelcnn("shapes", out="unbroken", **{CALL})
unbroken.save(f"unbroken-{{rank}}.safetensors")

step, taken = data_parallel.SharedTrainer._step, []
def dying_step(self, spent):
    if rank and is_first_try and spent >= 0.5:
        os.kill(os.getpid(), signal.SIGKILL)
    taken.append(spent)
    step(self, spent)
data_parallel.SharedTrainer._step = dying_step
pixelrs.train_pixelcnn("shapes", out="killed", **{CALL})
open(f"resumed-at-{{rank}}", "w").write(str(taken[0]))
data_parallel.SharedTrainer._step = step

shapes = pixelrs.read_data("shapes", size=64, split="test")
gan = pixelrs.train_stackgan(shapes, size=64, steps=3, batch_size=4, device="cpu", out="gan")
gan.save(f"gan-{{rank}}.safetensors")
try:
    pixelrs.train_pixelcnn("shapes", out="unbroken", seed=1, **{CALL})
except ValueError as error:
    open(f"refusal-{{rank}}", "w").write(str(error))

torch.distributed.init_process_group("gloo")
pixelrs.train_pixelcnn("shapes", out="in-own-group", **{CALL})
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "train.py").write_text(SCRIPT)
    launch = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1"
    launch += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    result = subprocess.run(
        [sys.executable, *launch.split(), "train.py"],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stderr
    return folder


def weights(path):
    return np.concatenate([array.ravel() for array in pixelrs.load(path, device="cpu")._arrays().values()])


def test_two_processes_match_one_on_the_joined_batch(job):
    alone = pixelrs.train_pixelcnn("shapes", progress=False, out=job / "alone", **CALL)
    other_seed = pixelrs.train_pixelcnn("shapes", progress=False, seed=1, **CALL)
    expected = alone.log_prob("shapes")
    np.testing.assert_allclose(pixelrs.load(job / "unbroken").log_prob("shapes"), expected, rtol=1e-4)
    assert not np.allclose(other_seed.log_prob("shapes"), expected, rtol=1e-3)


@pytest.mark.parametrize("name", ["unbroken", "gan"])
def test_every_process_gets_the_model(job, name):
    for rank in (0, 1):
        np.testing.assert_array_equal(weights(job / f"{name}-{rank}.safetensors"), weights(job / name))


def test_the_job_resumes_after_a_worker_is_killed(job):
    assert [float((job / f"resumed-at-{rank}").read_text()) for rank in (0, 1)] == [0.5, 0.5]
    np.testing.assert_array_equal(weights(job / "killed"), weights(job / "unbroken"))


def test_the_default_group_is_left_to_the_program(job):
    np.testing.assert_array_equal(weights(job / "in-own-group"), weights(job / "unbroken"))


def test_every_process_gets_the_error(job):
    assert all("different run" in (job / f"refusal-{rank}").read_text() for rank in (0, 1))
