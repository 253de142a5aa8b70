"""Two local processes in a process group of the program's own. Each function below runs on both."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import pixelrs
from pixelrs._training import data_parallel, rendezvous, reports
from processes import exit_codes
from tiny_runs import IMAGES, train, weights


def join(folder, name, rank):
    dist.init_process_group("gloo", init_method=f"file://{folder / name}", rank=rank, world_size=2)


def as_rank(rank, work, folder, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    reports.find_spec = reports.plot_losses = lambda *_: None  # slower than all the steps
    rendezvous._PROMPT_SECONDS = 100  # a loaded machine can set the ranks far apart
    join(folder, "store", rank)
    work(rank, folder, *arguments)
    dist.barrier()


def on_two_ranks(work, folder, *arguments):
    return exit_codes(*[(as_rank, rank, work, folder, *arguments) for rank in (0, 1)])


def before_each_step(action):
    """Returns the list of steps begun."""
    step = data_parallel.SharedTrainer._step
    begun = []

    def watched(self, spent):
        begun.append(spent)
        action(len(begun))
        step(self, spent)

    data_parallel.SharedTrainer._step = watched
    return begun


def rank_0_alone_is_told_how_to_train(rank, folder):
    if rank == 0:
        rendezvous._PROMPT_SECONDS = 0.1
        with pytest.raises(RuntimeError, match=r"ranks \[1\] did not make this call.*PIXELRS_DISTRIBUTED=0"):
            train(folder / "refused", steps=2)
        rendezvous._PROMPT_SECONDS = 100
    dist.barrier()
    train(folder / "together", steps=2)


def a_late_rank_0_is_waited_for(rank, folder):
    said = folder / "said"
    if rank == 1:
        rendezvous._PROMPT_SECONDS = 0
        rendezvous.say = said.write_text
    while rank == 0 and not said.exists():
        time.sleep(0.02)
    train(folder / "run", steps=2)
    assert "waiting for ranks [0]" in said.read_text()


def different_calls_are_refused(rank, folder):
    differences = {"lr": {"lr": 0.1 + rank}, "channels": {"channels": 8 + rank}, "data": {"images": IMAGES[rank::2]}}
    for name, options in differences.items():
        with pytest.raises(ValueError, match=f"{name} is .* on rank 0 and .* on rank 1.*PIXELRS_DISTRIBUTED=0"):
            train(folder / "run", steps=2, **options)
    with pytest.raises(ValueError, match="model is 'pixelcnn' on rank 0 and 'autoencoder' on rank 1"):
        (pixelrs.train_autoencoder if rank else pixelrs.train_pixelcnn)(IMAGES, steps=2, out=folder / "run")
    assert not (folder / "run").exists()


def each_can_train_alone(rank, folder):
    os.environ["PIXELRS_DISTRIBUTED"] = "0"
    model = train(folder / f"run{rank}", steps=2 + rank, batch_size=1)
    assert model.history[-1]["step"] == 2 + rank
    assert weights(pixelrs.load(folder / f"run{rank}", device="cpu")) == weights(model)


def a_second_group_works(rank, folder):
    first = train(folder / "first", steps=2)
    dist.barrier()
    dist.destroy_process_group()
    join(folder, "second-store", rank)
    assert weights(train(folder / "second", steps=2)) == weights(first)


def an_argument_refused_on_one_rank_ends_the_call_on_both(rank, folder):
    message = ""
    try:
        train(folder / "run", steps=2, arch="absent" if rank else "gated")
    except (ValueError, RuntimeError) as error:
        message = str(error)
    assert ("arch must be" if rank else "another process has left") in message


def a_step_that_fails_on_one_rank_ends_the_call_on_both(rank, folder):
    before_each_step(lambda count: 1 / (count != rank + 1))  # on rank 0 in the first call, and on rank 1 in the second
    for failing in (0, 1):
        with pytest.raises(ZeroDivisionError if rank == failing else RuntimeError):
            train(folder / "run", steps=2)
        dist.barrier()


@pytest.mark.parametrize(
    "work",
    [
        rank_0_alone_is_told_how_to_train,
        a_late_rank_0_is_waited_for,
        different_calls_are_refused,
        each_can_train_alone,
        a_second_group_works,
        an_argument_refused_on_one_rank_ends_the_call_on_both,
        a_step_that_fails_on_one_rank_ends_the_call_on_both,
    ],
)
def test_on_two_ranks(tmp_path, work):
    assert on_two_ranks(work, tmp_path) == [0, 0]


def terminate(rank, folder, signalled):
    before_each_step(lambda count: count == 7 and rank in signalled and signal.raise_signal(signal.SIGTERM))
    train(folder / "run", steps=20)


def resume(rank, folder):
    begun = before_each_step(lambda count: None)
    resumed = train(folder / "run", steps=20)
    assert len(begun) == 13
    assert weights(resumed) == weights(train(folder / "unbroken", steps=20))


@pytest.mark.parametrize("signalled", [[0], [1], [0, 1]], ids=str)
def test_sigterm_to_any_rank_loses_no_step(tmp_path, signalled):
    codes = on_two_ranks(terminate, tmp_path, signalled)
    assert [codes[rank] for rank in signalled] == [-signal.SIGTERM] * len(signalled)
    assert all(codes)
    (tmp_path / "store").unlink(missing_ok=True)
    assert on_two_ranks(resume, tmp_path) == [0, 0]
