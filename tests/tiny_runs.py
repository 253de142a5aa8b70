"""A tiny PixelCNN's training call, and ways to watch the loop."""

import dataclasses

import numpy as np

import pixelrs
from pixelrs._training import loop, reports

IMAGES = np.random.default_rng(0).integers(0, 4, (20, 4, 4), np.uint8)


def train(out, images=IMAGES, condition=None, **options):
    tiny = {"levels": 4, "channels": 8, "layers": 1, "batch_size": 2, "device": "cpu", "progress": False}
    return pixelrs.train_pixelcnn(images, condition, out=out, **tiny | options)


def replace_in_task(monkeypatch, **changes):
    start = loop._Loop.__init__
    monkeypatch.setattr(
        loop._Loop, "__init__", lambda self, task, *rest: start(self, dataclasses.replace(task, **changes), *rest)
    )


def weights(model):
    return {name: array.tobytes() for name, array in model._arrays().items()}


def watch_steps(patch, after_step=lambda count: None):
    """Returns a list that grows by one for each training step of any phase."""
    taken, start = [], loop._Loop.__init__

    class Watched:
        def __init__(self, trainer):
            self.trainer = trainer

        def __getattr__(self, name):
            return getattr(self.trainer, name)

        def step(self, spent):
            self.trainer.step(spent)
            taken.append(spent)
            after_step(len(taken))

    def watched_start(self, task, run, folder):
        start(self, dataclasses.replace(task, trainer=Watched(task.trainer)), run, folder)

    patch.setattr(loop._Loop, "__init__", watched_start)
    patch.setattr(reports, "plot_losses", lambda *_: None)  # slower than all the steps
    return taken
