"""The char-CNN-RNN text encoder (Reed et al. 2016), from stock PyTorch layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

KERNEL, POOL = 4, 3
RESERVED_TOKENS = 2


class TextEncoder(nn.Module):
    """With the sizes in the `config` of a pixelrs encoder. Like that one, it does not pad to a fixed length."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        widths, characters = config["widths"], config["vocabulary"]["characters"]
        self.tokens = {character: token for token, character in enumerate(characters, RESERVED_TOKENS)}
        self.table = nn.Embedding(RESERVED_TOKENS + len(characters), widths[0])
        self.convs = nn.Sequential()
        for depth, pool in enumerate([nn.MaxPool1d(POOL), nn.MaxPool1d(POOL), nn.Identity()]):
            conv = nn.Conv1d(widths[depth], widths[depth + 1], KERNEL, padding=KERNEL // 2)
            self.convs.extend([conv, nn.ReLU(inplace=True), pool])
        self.recurrent = nn.GRU(widths[3], widths[3], config["recurrent_layers"])
        self.projection = nn.Linear(widths[3], config["size"])

    @torch.inference_mode()
    def encode(self, caption: str) -> Tensor:
        """A unit vector `[1, size]`."""
        tokens = torch.tensor([self.tokens[character] for character in caption.lower() if character in self.tokens])
        steps = self.convs(self.table(tokens).T).T
        states, _ = self.recurrent(functional.layer_norm(steps, steps.shape[1:]))
        return functional.normalize(self.projection(states.mean(0, keepdim=True)))
