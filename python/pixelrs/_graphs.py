"""CUDA graphs, which Rust uses to replay a training step or a step of the tensor sampler."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class Recorder:
    """Its graphs share their memory, which is safe since none keeps a result there."""

    def __init__(self, cuda: int) -> None:
        self._stream = torch.cuda.Stream(cuda)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # a pool cannot be used again once its last graph has gone

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        usual = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            yield
        usual.wait_stream(self._stream)

    @contextmanager
    def recording(self) -> Iterator[Callable[[], None]]:
        if not self._graphs:  # the pool cannot use the memory that the warm-up left in the cache
            torch.cuda.synchronize(self._stream.device)
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        with self.warming_up():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            yield graph.replay
            graph.capture_end()


def recorder_for(cuda: int | None) -> Recorder | None:
    """Graphs have not yet run on a GPU, so they are off unless PIXELRS_CUDA_GRAPHS is 1."""
    return Recorder(cuda) if cuda is not None and os.environ.get("PIXELRS_CUDA_GRAPHS") == "1" else None
