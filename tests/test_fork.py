"""A forked child works or is told to spawn, and never hangs."""

import os
import signal
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch

import pixelrs
from pixelrs import _progress

FOLDER = Path(__file__).parent / "format_1"


def succeeds_in_child(work):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(60)
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


@pytest.fixture
def model():
    return pixelrs.load(FOLDER / "run", device="cpu")


def test_a_child_samples_on_several_threads_after_its_parent_has(model):
    def sample_again():
        np.testing.assert_array_equal(model.sample(8, seed=0), expected)
        assert torch.get_num_threads() == 2

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = np.asarray(model.sample(8, seed=0))
        assert succeeds_in_child(sample_again)
        sample_again()
    finally:
        torch.set_num_threads(threads)


def test_a_child_forked_during_another_threads_call_is_told_to_spawn(model, monkeypatch):
    is_inside = threading.Event()
    may_end = threading.Event()

    def hold_the_lock(*_):
        is_inside.set()
        may_end.wait()
        raise InterruptedError

    def sample_long():
        with pytest.raises(InterruptedError):
            model.sample(10**6)

    def use():
        for call in (lambda: model.sample(1), lambda: pixelrs.load(FOLDER / "run"), lambda: model._rebuilt({})):
            with pytest.raises(RuntimeError, match="spawn"):
                call()

    monkeypatch.setattr(_progress, "advance", hold_the_lock)
    thread = threading.Thread(target=sample_long)
    thread.start()
    try:
        assert is_inside.wait(60)
        assert succeeds_in_child(use)
    finally:
        may_end.set()
        thread.join()
    assert succeeds_in_child(lambda: model.sample(1))
