"""The text encoders, from stock PyTorch layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Each convolution's kernel, and the pooling after it.
STAGES = {"char": [(4, 3), (4, 3), (4, 1)], "word": [(3, 1), (2, 3), (2, 1)]}
RESERVED_TOKENS = 2


class TextEncoder(nn.Module):
    """With the sizes in the `config` of a pixelrs encoder. Like that one, it does not pad to a fixed length."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        widths = config["widths"]
        self.by_word = not config["arch"].startswith("char")
        known = config["vocabulary"]["words" if self.by_word else "characters"]
        self.tokens = {each: token for token, each in enumerate(known, RESERVED_TOKENS)}
        self.table = nn.Embedding(RESERVED_TOKENS + len(known), widths[0])
        self.factors = nn.Linear(widths[0], 2 * widths[0], bias=False) if config["arch"].startswith("bag") else None
        if self.factors:
            return
        self.convs = nn.Sequential()
        for depth, (kernel, pool) in enumerate(STAGES["word" if self.by_word else "char"]):
            conv = nn.Conv1d(widths[depth], widths[depth + 1], kernel, padding=kernel // 2)
            self.convs.extend([conv, nn.ReLU(inplace=True)])
            if pool > 1:
                self.convs.append(nn.MaxPool1d(pool))
        layers = config["recurrent_layers"]
        self.recurrent = nn.GRU(widths[3], widths[3], layers, batch_first=True) if layers else None
        self.projection = nn.Linear(widths[3], config["size"])

    def tokenise(self, captions: list[str]) -> Tensor:
        parts = (caption.lower().split() if self.by_word else caption.lower() for caption in captions)
        rows = [[self.tokens[each] for each in part if each in self.tokens] for part in parts]
        longest = max(map(len, rows))
        return torch.tensor([row + [0] * (longest - len(row)) for row in rows])

    def forward(self, tokens: Tensor) -> Tensor:
        """Unit vectors. Padding is not masked, which only saves this baseline work."""
        if self.factors:
            words = self.table(tokens)
            first, second = self.factors(words).chunk(2, 2)
            return functional.normalize(words.sum(1) + (first[:, :-1] * second[:, 1:]).sum(1))
        steps = self.convs(self.table(tokens).mT).mT
        steps = functional.layer_norm(steps, steps.shape[2:])
        if self.recurrent:
            steps, _ = self.recurrent(steps)
        return functional.normalize(self.projection(steps.mean(1)))

    @torch.inference_mode()
    def encode(self, captions: list[str]) -> Tensor:
        return torch.cat([self(self.tokenise(captions[start : start + 128])) for start in range(0, len(captions), 128)])


def contrastive_loss(a: Tensor, b: Tensor) -> Tensor:
    scores = 10 * functional.normalize(a) @ functional.normalize(b).T
    return -(scores.log_softmax(0) + scores.log_softmax(1)).diagonal().mean() / 2
