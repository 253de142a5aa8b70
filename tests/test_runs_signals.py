"""Signals and a lost stderr cost no work. The runs are long enough that most steps are not saved anyway."""

import io
import os
import signal
import sys
import time

import pytest

from pixelrs._training import reports
from processes import exit_codes
from tiny_runs import replace_in_task, train, watch_steps, weights

STEPS = 40


@pytest.fixture(autouse=True)
def _no_tensorboard(monkeypatch):
    monkeypatch.setattr(reports, "find_spec", lambda name: None)


@pytest.fixture
def handle_sigterm():
    previous = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, previous)


def train_with_signals(out, numbers, is_in_validation):
    def send(*_):
        for number in numbers:
            signal.raise_signal(number)
        time.sleep(600 * is_in_validation)

    patch = pytest.MonkeyPatch()
    patch.setattr(reports, "find_spec", lambda name: None)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup ignores it
    watch_steps(patch, lambda count: count == 7 and send())
    if is_in_validation:
        replace_in_task(patch, validate=send)
    train(out, steps=STEPS, validation=0.25 if is_in_validation else None)


@pytest.mark.parametrize(
    ("numbers", "is_in_validation", "saved"),
    [
        ([signal.SIGTERM], False, 7),
        ([signal.SIGTERM, signal.SIGTERM], False, 7),
        ([signal.SIGHUP], False, 7),
        ([signal.SIGTERM], True, 4),
    ],
)
def test_a_fatal_signal_waits_only_for_the_save(tmp_path, monkeypatch, numbers, is_in_validation, saved):
    assert exit_codes((train_with_signals, tmp_path / "run", numbers, is_in_validation)) == [-numbers[0]]
    taken = watch_steps(monkeypatch)
    options = {"steps": STEPS, "validation": 0.25 if is_in_validation else None}
    resumed = train(tmp_path / "run", **options)
    assert len(taken) == STEPS - saved
    assert weights(resumed) == weights(train(tmp_path / "unbroken", **options))


def test_a_process_that_its_own_sigterm_cannot_end_exits(tmp_path, monkeypatch, handle_sigterm):
    """As the first process of a container does."""
    handle_sigterm(signal.SIG_DFL)
    watch_steps(monkeypatch, lambda count: signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None))
    monkeypatch.setattr(signal, "raise_signal", lambda number: None)
    with pytest.raises(SystemExit) as caught:
        train(tmp_path, steps=STEPS)
    assert caught.value.code == 143
    assert (tmp_path / "state.safetensors").exists()


def test_the_programs_own_handler_runs_after_the_save(tmp_path, monkeypatch, handle_sigterm):
    was_saved = []

    def handler(number, frame):
        was_saved.append((tmp_path / "state.safetensors").exists())

    handle_sigterm(handler)
    watch_steps(monkeypatch, lambda count: count == 7 and signal.raise_signal(signal.SIGTERM))
    assert train(tmp_path, steps=STEPS).history[-1]["step"] == STEPS
    assert was_saved == [True]
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.usefixtures("default_interrupt")
def test_a_second_ctrl_c_does_not_wait(tmp_path, monkeypatch):
    watch_steps(monkeypatch, lambda count: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt) as caught:
        train(tmp_path, steps=STEPS)
    assert not caught.value.args
    assert not (tmp_path / "state.safetensors").exists()


def test_a_worker_forked_during_training_can_be_terminated(tmp_path, monkeypatch, handle_sigterm):
    codes = []

    def fork(count):
        if not (pid := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    handle_sigterm(signal.SIG_DFL)
    watch_steps(monkeypatch, fork)
    train(tmp_path, steps=1)
    assert codes == [-signal.SIGTERM]


@pytest.mark.parametrize("loss", ["reader", "stream", "none"])
@pytest.mark.parametrize("lost_at", [0, 3])
def test_training_goes_on_without_stderr(tmp_path, monkeypatch, loss, lost_at):
    reader, writer = (io.FileIO(descriptor, mode) for descriptor, mode in zip(os.pipe(), "rw", strict=True))
    # Closing the stream flushes it, as Python's exit does, and that must not fail either.
    with reader, io.TextIOWrapper(io.BufferedWriter(writer)) as stream, monkeypatch.context() as patch:
        lose = {"reader": reader.close, "stream": stream.close, "none": lambda: patch.setattr(sys, "stderr", None)}
        patch.setattr(sys, "stderr", stream)
        watch_steps(patch, lambda count: count == lost_at and lose[loss]())
        if lost_at == 0:
            lose[loss]()
        assert train(tmp_path, steps=6, progress=True).history[-1]["step"] == 6
