"""The text encoders in plain PyTorch: one caption at a time, so with no padding and no masks."""

import itertools

import torch
from torch import nn
from torch.nn import functional


def encoder_for(config):
    return (Bag if config["arch"] == "bag-of-bigrams" else Convolutional)(config)


class TextEncoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.by_word = not config["arch"].startswith("char")
        self.symbols = list(config["vocabulary"]["words" if self.by_word else "characters"])

    def forward(self, caption):
        """A unit vector, for lower-case words between single spaces."""
        if self.by_word:
            tokens = [2 + self.symbols.index(word) if word in self.symbols else 1 for word in caption.split()]
        else:
            tokens = [2 + self.symbols.index(character) for character in caption if character in self.symbols]
        return functional.normalize(self.unnormalised(torch.tensor(tokens)), dim=0)


class Bag(TextEncoder):
    def __init__(self, config):
        super().__init__(config)
        self.tokens = nn.Parameter(torch.empty(2 + len(self.symbols), config["size"]))
        self.factors = nn.Parameter(torch.empty(config["size"], 2 * config["size"]))

    def unnormalised(self, tokens):
        first, second = self.factors.chunk(2, 1)
        total = self.tokens[tokens[tokens > 1]].sum(0)
        for before, after in itertools.pairwise(tokens):
            if before > 1 and after > 1:
                total = total + (self.tokens[before] @ first) * (self.tokens[after] @ second)
        return total / (tokens > 1).sum().clamp(min=1)

    def native_arrays(self, of=torch.Tensor.detach):
        return {name: of(weights).numpy() for name, weights in self.named_parameters()}


class Convolutional(TextEncoder):
    def __init__(self, config):
        super().__init__(config)
        widths = config["widths"]
        kernels, self.pools = ((3, 2, 2), (1, 3, 1)) if self.by_word else ((4, 4, 4), (3, 3, 1))
        self.tokens = nn.Embedding(2 + len(self.symbols), widths[0])  # after padding and the unknown word
        self.convs = nn.ModuleList(map(nn.Conv1d, widths, widths[1:], kernels))
        layers = config["recurrent_layers"]
        self.gru = nn.GRU(widths[3], widths[3], layers) if layers else None
        self.projection = nn.Linear(widths[3], config["size"])

    def unnormalised(self, tokens):
        x = self.tokens(tokens).T
        for conv, pool in zip(self.convs, self.pools, strict=True):
            (kernel,) = conv.kernel_size
            x = conv(functional.pad(x, ((kernel - 1) // 2, kernel // 2))).relu()
            x = functional.max_pool1d(x, pool, ceil_mode=True)
        steps = functional.layer_norm(x.T, x.shape[:1])
        if self.gru:
            steps, _ = self.gru(steps)
        return self.projection(steps.mean(0))

    def native_arrays(self, of=torch.Tensor.detach):
        """The weights, or something `of` them, by their names and layouts in a checkpoint."""
        tensors = {name: of(weights) for name, weights in self.named_parameters()}
        tensors["tokens"] = tensors.pop("tokens.weight")
        tensors["projection.weight"] = tensors["projection.weight"].T
        tensors |= {f"convs.{k}.weight": of(conv.weight).permute(2, 1, 0) for k, conv in enumerate(self.convs)}
        return {name: tensor.detach().float().contiguous().numpy() for name, tensor in tensors.items()}


def contrastive_loss(first, second):
    scores = 10 * functional.normalize(first) @ functional.normalize(second).T
    return sum(functional.cross_entropy(each, torch.arange(len(scores))) for each in (scores, scores.T)) / 2


def joint_embedding_loss(recipe, images, texts):
    """For matching rows of image and text features. Without images, shortened captions follow the whole ones."""
    if recipe == "fast":
        return contrastive_loss(*texts.chunk(2)) if images is None else contrastive_loss(images, texts)
    scores, count = images @ texts.T, len(images)
    pairs = [(i, j) for i in range(count) for j in range(count) if i != j]
    return sum((1 + each[i, j] - each[i, i]).relu() for each in (scores, scores.T) for i, j in pairs) / count**2
