"""The PixelCNN training step."""

from functools import partial

from ..baselines.pixelcnn import training_step
from ..harness import memory
from ..harness.contestants import BATCHES, Network, multiply_adds
from ..harness.tables import Table, comparison, floor_share, megabytes
from ..harness.timing import PRECISIONS, Settings, Work

_PASSES = 3  # forward, then the gradients of the inputs and of the weights


def _step(network: Network, batch: int, contestant: str, precision: str) -> Work:
    if contestant == "pixelrs":
        return partial(network.trainer(batch, precision).step, 0.0)
    baseline = network.baseline(tuned=contestant != "Usual")
    return training_step(baseline, batch, precision, compiled=contestant == "Compiled")


def speed(network: Network, settings: Settings) -> Table:
    batch = settings.scaled(BATCHES[network])
    rivals = settings.tuned_rivals
    entries = [("Usual", "fp32"), *((name, precision) for name in ("pixelrs", *rivals) for precision in PRECISIONS)]
    took = settings.race({entry: _step(network, batch, *entry) for entry in entries})
    arithmetic = _PASSES * batch * multiply_adds(network.model())
    rows = []
    for precision in PRECISIONS:
        best = {name: min(took[name, precision], took[name, "fp32"]) for name in rivals}
        seconds = {"pixelrs": took["pixelrs", precision], "Usual": took["Usual", "fp32"], **best}
        floor = floor_share(arithmetic, precision, seconds["pixelrs"])
        rows.append(comparison(f"step of {batch}, {precision}", seconds) | floor)
    method = (
        "Forward pass, backward pass and optimiser, on the same network. Usual PyTorch is always in fp32; "
        "in a bf16 row, the others are the faster of bf16 and fp32."
    )
    return Table(f"Training {network}", method, rows)


def _step_bytes(network: Network, batch: int, contestant: str, precision: str) -> int:
    _step(network, 2, contestant, precision)()  # loads the code, which would count as memory
    before = memory.reset_peak()
    step = _step(network, batch, contestant, precision)
    for _ in range(2):  # the second holds the optimiser's state too
        step()
    return memory.peak() - before


def peak_memory(settings: Settings) -> Table:
    rows = []
    for network, full_batch in BATCHES.items():
        batch = settings.scaled(full_batch)
        usual = memory.in_fresh_process(_step_bytes, network, batch, "Usual", "fp32")
        for precision in PRECISIONS:
            ours = memory.in_fresh_process(_step_bytes, network, batch, "pixelrs", precision)
            sizes = {"pixelrs": megabytes(ours), "Usual": megabytes(usual), "Share of usual": f"{ours / usual:.0%}"}
            rows.append({"Work": f"{network}, step of {batch}, {precision}", **sizes})
    method = "Growth of peak resident memory in MB, over two steps in a fresh process. Usual PyTorch is in fp32."
    return Table("Memory of a training step", method, rows)
