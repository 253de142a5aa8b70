"""PixelCNNs and their auto-encoder in plain PyTorch: NCHW, float64, and dense kernels times explicit masks.

Only the names and layouts of a checkpoint's tensors are shared with pixelrs. Images go in and out as `[N,H,W,C]`.
"""

import itertools

import numpy as np
import torch
import torch.nn.functional as F

STATISTICS = ("running_mean", "running_var", "standard.centre", "standard.spread")


def as_weights(arrays):
    """Float64 leaves. Statistics and the frozen text encoder get no gradient."""
    return {
        name: torch.tensor(
            np.asarray(array), dtype=torch.float64, requires_grad=not (name.endswith(STATISTICS) or ".text." in name)
        )
        for name, array in arrays.items()
    }


def under(weights, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def linear(weights, name, x):
    return F.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])


def gate(x):
    a, b = x.chunk(2, 1)
    return a.tanh() * b.sigmoid()


def scaled(values, levels):
    return values.double() * 2 / (levels - 1) - 1


def downsample(weights, x):
    """Strided 4x4 convolutions until no side is over 4, then a linear layer."""
    for k in itertools.count():
        even = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
        kernel = weights[f"convs.{k}.weight"].permute(3, 2, 0, 1).contiguous()
        x = F.conv2d(even, kernel, weights[f"convs.{k}.bias"], stride=2, padding=1).relu()
        if max(x.shape[2:]) <= 4:
            return linear(weights, "linear", x.permute(0, 2, 3, 1).flatten(1))


def upsample(weights, vectors, height, width):
    """A linear layer, then doublings that each end in a 3x3, then a crop."""
    times = len(under(weights, "convs.")) // 2
    small = [-(-side // 2**times) for side in (height, width)]
    x = linear(weights, "linear", vectors).view(len(vectors), *small, -1).permute(0, 3, 1, 2)
    for k in range(times):
        kernel = weights[f"convs.{k}.weight"].permute(2, 3, 0, 1).contiguous()
        x = F.conv2d(F.interpolate(x.relu(), scale_factor=2), kernel, weights[f"convs.{k}.bias"], padding=1)
    return x[:, :, :height, :width]


def window(reach, part):
    """Which taps of a square kernel are live."""
    y, x = torch.meshgrid(*[torch.arange(-reach, reach + 1)] * 2, indexing="ij")
    row = (y == 0) & (x <= 0)
    return {"causal": (y < 0) | row, "row": row, "above": y < 0, "upper half": y <= 0}[part]


def neighbourhood(images, levels):
    """A residual network's pixel features, context, guesses and contrast, one pixel at a time."""
    images = images.double()
    count, height, width, colours = images.shape
    taps = [(dy, dx) for dy in (-2, -1, 0) for dx in range(-2, 3) if (dy, dx) < (0, 0)]
    results = []
    for y, x in itertools.product(range(height), range(width)):
        near = {(dy, dx): images[:, y + dy, x + dx] for dy, dx in taps if y + dy >= 0 and 0 <= x + dx < width}
        nearest = [near[tap] for tap in ((0, -1), (-1, 0)) if tap in near]
        guess = sum(nearest) / len(nearest) if nearest else torch.full((count, colours), (levels - 1) / 2).double()
        differences = torch.stack([near.get(tap, guess) - guess for tap in taps], 2)
        size = differences.abs().sum(2) / max(len(near), 1)
        contrast = size.mean(1, keepdim=True) + 1
        flags = [torch.full_like(guess, place == 0) for place in (y, x)]
        rest = torch.stack([size.log1p() - 2, scaled(guess, levels), *flags], 2)
        context = torch.cat([differences / contrast[..., None], rest], 2)
        residual = images[:, y, x] - guess
        relative = torch.cat([residual[:, :1] / contrast, residual.diff(dim=1)], 1)
        own, relative = (each.sign() * each.abs().log1p() for each in (residual, relative))
        features = torch.stack([scaled(images[:, y, x], levels), own / 2, own.abs() / 2 - 0.7, relative], 2)
        results.append([features.flatten(1), context.flatten(1), guess, contrast])
    return [torch.stack(each, 1).unflatten(1, (height, width)) for each in zip(*results, strict=True)]


def logistic_mixture(outputs, images, components, levels, frame=None):
    """PixelCNN++, equations 2 and 3: `[N,H,W,C,levels]` log-probabilities of each colour given the earlier ones.

    With a `frame` of guesses and contrasts, means are corrections in units of contrast, and follow earlier errors.
    """
    colours = images.shape[3]
    rows = outputs.unflatten(3, (-1, components))
    logits, means, log_scales, coefficients = rows.split([1, colours, colours, colours * (colours - 1) // 2], 3)
    pulls, shares = iter((coefficients if frame else coefficients.tanh()).unbind(3)), logits[..., 0, :].softmax(3)
    edges = scaled(torch.arange(levels - 1) + 0.5, levels)
    drivers = scaled(images, levels)[..., None]
    if frame:
        guesses, contrast = frame
        drivers = ((images - guesses) / contrast)[..., None] - means
    result = []
    for colour in range(colours):
        if frame:
            edges = ((torch.arange(levels - 1) + 0.5 - guesses[..., [colour]]) / contrast)[..., None, :]
        mean = means[..., colour, :] + sum(next(pulls) * drivers[..., k, :] for k in range(colour))
        scale = log_scales[..., colour, :].clamp(min=-7).exp()
        z = (edges - mean[..., None]) / scale[..., None]
        lower, upper = F.pad(z, (1, 0), value=-torch.inf), F.pad(z, (0, 1), value=torch.inf)
        # The same difference, taken on the side where the CDF is not nearly 1.
        mass = torch.where(lower > 0, (-lower).sigmoid() - (-upper).sigmoid(), upper.sigmoid() - lower.sigmoid())
        result.append((shares[..., None] * mass).sum(3).log())
        shares = shares * mass.take_along_dim(images[..., colour, None, None], 4)[..., 0]
        shares = shares / shares.sum(3, keepdim=True)
    return torch.stack(result, 3)


class PixelCNN:
    """A condition is class indices, vectors, maps or caption embeddings, one for each image.

    After a pass, `live_weights` has the number of ones in each convolution's mask.
    """

    def __init__(self, config, weights, training=False):
        self.config, self.weights, self.training = config, weights, training
        self.groups = config["colours"] if config["head"] == "softmax" else 1
        self.reach = config["kernel"] // 2
        self.dilations = list(itertools.islice(itertools.cycle(config["dilations"]), config["layers"]))
        self.live_weights = {}

    def distributions(self, images, condition=None):
        """`[N,H,W,C,levels]` log-probabilities of each sub-pixel, given the earlier ones in `images`."""
        config, images = self.config, torch.tensor(np.asarray(images)).long()
        self.read_condition(condition)
        network = {"masked": self.masked, "single-stack": self.single_stack, "gated": self.gated}[config["arch"]]
        self.context, frame = None, None
        if config.get("residual"):
            pixels, context, *frame = neighbourhood(images, config["levels"])
            pixels, self.context = pixels.permute(0, 3, 1, 2), context.permute(0, 3, 1, 2)
        x = network(pixels if frame else self.embed(images))
        if config["head_channels"]:
            x = self.layer("hidden", x, config["head_channels"]).relu()
        colours, levels, components = config["colours"], config["levels"], config["mixtures"]
        if config["head"] == "softmax":
            logits = self.layer("head", x, colours * levels).permute(0, 2, 3, 1)
            return logits.unflatten(3, (colours, levels)).log_softmax(4)
        outputs = self.layer("head", x, components * (1 + 2 * colours + colours * (colours - 1) // 2))
        outputs = self.informed("head", outputs)
        return logistic_mixture(outputs.permute(0, 2, 3, 1), images, components, levels, frame)

    def log_prob(self, images, condition=None):
        """`[N,H,W,C]`, in nats."""
        values = torch.tensor(np.asarray(images)).long()
        return self.distributions(images, condition).take_along_dim(values[..., None], 4)[..., 0]

    def embed(self, images):
        config, features = self.config, []
        if config["levels"] <= 256 or config["head"] == "logistic":
            values = scaled(images, config["levels"])[..., None]
            features.append((values + 1) / 2 if config["arch"] == "single-stack" else values)
        if config["embedding"]:
            tables = self.weights["embedding"].view(config["colours"], config["levels"], -1)
            features.append(tables[torch.arange(config["colours"]), images])
        return torch.cat(features, 4).flatten(3).permute(0, 3, 1, 2)

    def masked(self, x):
        width = self.config["channels"]
        x = self.conditioned("stem", self.informed("stem", self.layer("stem", x, 2 * width, window(3, "causal"), "A")))
        for k, dilation in enumerate(self.dilations):
            name = f"layers.{k}"
            inner = self.layer(f"{name}.down", x.relu(), width).relu()
            inner = self.layer(f"{name}.middle", inner, width, window(self.reach, "causal"), "B", dilation)
            x = x + self.layer(f"{name}.up", self.conditioned(f"{name}.middle", inner).relu(), 2 * width)
        return x.relu()

    def single_stack(self, x):
        width, taps = self.config["channels"], window(self.reach, "causal")
        for k, dilation in enumerate(self.dilations):
            name = f"layers.{k}"
            x = self.convolve(f"{name}.conv", x, width, taps, "B" if k else "A", dilation, halves=2)
            x = x if k else self.informed(name, x)
            if self.map is not None:
                x = x + self.weights[f"{name}.bias"][:, None, None]
            norm = under(self.weights, f"{name}.norm.")
            statistics = (None, None) if self.training else (norm["running_mean"], norm["running_var"])
            x = F.batch_norm(gate(self.conditioned(name, x)), *statistics, norm["weight"], norm["bias"], self.training)
        return x

    def gated(self, x):
        """The vertical stack starts one row up, so all its features are safe for every colour."""
        width = self.config["channels"]
        vertical = self.layer("above", x, width, window(3, "above"), None)
        horizontal = self.informed("left", self.layer("left", x, width, window(3, "row"), "A"))
        for k, dilation in enumerate(self.dilations):
            name = f"layers.{k}"
            rows = self.layer(f"{name}.vertical", vertical, 2 * width, window(self.reach, "upper half"), None, dilation)
            if k + 1 < len(self.dilations):
                vertical = gate(self.conditioned(f"{name}.vertical", rows))
            row = self.layer(f"{name}.horizontal", horizontal, width, window(self.reach, "row"), "B", dilation, 2)
            row = row + self.convolve(f"{name}.horizontal.link", rows, 2 * width, mask_type=None)
            opened = gate(self.conditioned(f"{name}.horizontal", row))
            horizontal = horizontal + self.layer(f"{name}.out", opened, width)
        return horizontal.relu()

    def read_condition(self, condition):
        """Sets `shifts`, the unused columns of the bias V h, and `map`."""
        config, weights, self.shifts, self.map = self.config, under(self.weights, "condition."), None, None
        kind, size = config["condition"]["kind"], (config["height"], config["width"])
        if kind == "none":
            return
        if kind == "classes":
            h = short = F.one_hot(torch.as_tensor(condition), len(config["condition"]["labels"])).double()
        else:
            h = (torch.as_tensor(condition).double() - weights["standard.centre"]) / weights["standard.spread"]
            short = h / h.shape[1] ** 0.5
        if kind == "map":
            self.map = h.permute(0, 3, 1, 2)
        elif kind == "classes" and config["arch"] == "single-stack" and not config["spatial"]:
            self.map = linear(weights, "label_map", h).view(-1, 1, *size)
        else:
            self.shifts = (short @ weights["bias"])[:, :, None, None]
            self.map = upsample(under(weights, "map."), h, *size) if config["spatial"] else None

    def informed(self, name, x):
        if self.context is None:
            return x
        return x + torch.einsum("nihw,io->nohw", self.context, self.weights[f"{name}.context.weight"][0])

    def conditioned(self, name, x):
        width = x.shape[1]
        if self.shifts is not None:
            x, self.shifts = x + self.shifts[:, :width], self.shifts[:, width:]
        return x if self.map is None else x + self.convolve(f"{name}.map", self.map, width, mask_type=None)

    def layer(self, name, x, *shape):
        return self.convolve(f"{name}.conv", x, *shape) + self.weights[f"{name}.bias"][:, None, None]

    def convolve(self, name, x, width, taps=None, mask_type="B", dilation=1, halves=1):
        """To `halves` blocks of `width` features. Each block splits into colour groups on its own."""
        taps = window(0, "causal") if taps is None else taps
        reach, sources, targets = len(taps) // 2, self.group_of(x.shape[1]), self.group_of(width).repeat(halves)
        mask = taps.repeat(len(targets), len(sources), 1, 1)
        if mask_type:
            mask[:, :, reach, reach] = targets[:, None] > sources if mask_type == "A" else targets[:, None] >= sources
        self.live_weights[name] = int(mask.sum())

        # Whatever the checkpoint does not fill stays large, so that a mask which disagrees with it shows.
        kernel = torch.full((*taps.shape, len(sources), len(targets)), 100.0, dtype=torch.float64)
        stored = under(self.weights, f"{name}.")
        for (row, column), matrix in zip(taps.nonzero(), stored.get("weight", []), strict=False):
            kernel[row, column] = matrix
        for group in range(self.groups):
            if (block := stored.get(f"centre{group}")) is not None:
                kernel[reach, reach, : len(block), targets == group] = block
        return F.conv2d(x, kernel.permute(3, 2, 0, 1) * mask, padding=reach * dilation, dilation=dilation)

    def group_of(self, width):
        """The colour that each of `width` features belongs to."""
        ends = [(group + 1) * width // self.groups for group in range(self.groups)]
        return torch.bucketize(torch.arange(width), torch.tensor(ends), right=True)


class Autoencoder:
    def __init__(self, config, weights):
        self.config, self.weights, self.is_mse = config["pixelcnn"], weights, config["decoder"] == "mse"

    def pixels(self, images):
        return scaled(torch.tensor(images), self.config["levels"]).permute(0, 3, 1, 2)

    def encode(self, images):
        return 3 * (downsample(under(self.weights, "encoder."), self.pixels(images)) / 3).tanh()

    def decode(self, codes):
        """The MSE decoder's `[N,C,H,W]`, on the scale of `pixels`."""
        return upsample(under(self.weights, "decoder."), codes, self.config["height"], self.config["width"])

    def loss(self, images):
        if self.is_mse:
            return F.mse_loss(self.decode(self.encode(images)), self.pixels(images))
        decoder = PixelCNN(self.config, under(self.weights, "decoder."), training=True)
        return -decoder.log_prob(images, self.encode(images)).mean()
