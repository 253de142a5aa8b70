"""StackGAN and StackGAN++ in plain PyTorch: explicit upsampling, tiled vectors and `nn.BatchNorm`.

A generator's `state_dict()` has the keys of the official releases. Each network's `views(of)` gives its tensors by
their native names, in the native order of elements; those of a discriminator are writable views.
`of` picks a tensor's values or its gradient.
"""

import itertools
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

from pixelrs import StackGAN, _native

KL_WEIGHTS = {"paper": 2.0, "fast": 0.7}
FEATURE_GAIN, GUIDANCE_WEIGHT = 4.0, 150.0
CONTRASTIVE_SCALE = 10.0
MATCHING_WEIGHTS = {"discriminator": 0.2, "generator": 0.2}

_ACTIVATIONS = {"identity": nn.Identity, "relu": nn.ReLU, "leaky": lambda: nn.LeakyReLU(0.2), "glu": lambda: nn.GLU(1)}


def tiny_config(arch, size, *, recipe="paper", embedding=7, **changes):
    """Odd, unequal sizes, so that a swapped axis cannot go unnoticed."""
    activations = {"v1": ("leaky", "relu"), "v2": ("glu", "glu")}[arch] if recipe == "paper" else ("identity", "relu")
    return {
        "arch": arch,
        "recipe": recipe,
        "size": size,
        "text": {"kind": "embeddings", "size": embedding} if embedding else {"kind": "none"},
        "noise": 6,
        "condition": 5,
        "augment": True,
        "condition_activation": activations[0],
        "activation": activations[1],
        "widths": [20, 14, 11, 9, 8],
        "later_width": 4,
        "residuals": 2,
    } | changes


def _halves(activation):
    return 2 if activation == "glu" else 1


def _conv(inputs, outputs, kernel=3):
    return nn.Conv2d(inputs, outputs, kernel, stride=2 if kernel == 4 else 1, padding=int(kernel > 1), bias=False)


def _block(inputs, outputs, activation, kernel=3):
    outputs *= _halves(activation)
    return nn.Sequential(_conv(inputs, outputs, kernel), nn.BatchNorm2d(outputs), _ACTIVATIONS[activation]())


def _up(inputs, outputs, activation):
    return nn.Sequential(nn.Upsample(scale_factor=2), *_block(inputs, outputs, activation))


def _image(width):
    return nn.Sequential(_conv(width, 3), nn.Tanh())


def _tiled(vector, features):
    return vector[:, :, None, None].expand(-1, -1, *features.shape[2:])


def _under(prefix, views):
    return {f"{prefix}.{name}": view for name, view in views.items()}


def _norm_views(norm, of):
    parts = ("weight", "bias", "running_mean", "running_var")
    return {f"norm.{part}": of(getattr(norm, part)) for part in parts if of(getattr(norm, part)) is not None}


def _block_views(block, of, tiled=None):
    """`tiled` is the range of inputs that a vector fills."""
    is_up = isinstance(block[0], nn.Upsample)
    conv, after = list(block)[is_up : is_up + 2]
    kernel = of(conv.weight).permute((2, 3, 0, 1) if is_up else (2, 3, 1, 0))
    views = {"weight": kernel}
    if tiled:
        features = kernel[:, :, : tiled.start] if tiled.start else kernel[:, :, tiled.stop :]
        views = {"weight": features, "condition": kernel[:, :, tiled.start : tiled.stop]}
    return views | (_norm_views(after, of) if isinstance(after, nn.BatchNorm2d) else {})


def _series_views(prefix, blocks, of):
    return {
        f"{prefix}.{k}.{name}": view for k, each in enumerate(blocks) for name, view in _block_views(each, of).items()
    }


def _linear_views(linear, of):
    return {"weight": of(linear.weight).T, "bias": of(linear.bias)}


class Augmentation(nn.Module):
    def __init__(self, config):
        super().__init__()
        activation, self.is_on = config["condition_activation"], config["augment"]
        self.fc = nn.Linear(config["text"]["size"], 2 * config["condition"] * _halves(activation))
        self.activation = _ACTIVATIONS[activation]()

    def forward(self, embeddings, noise):
        mean, log_variance = self.activation(self.fc(embeddings)).chunk(2, 1)
        self.drawn_from = torch.distributions.Normal(mean, (log_variance / 2).exp())
        return mean + self.drawn_from.stddev * noise if self.is_on else mean

    def divergence(self):
        """Of the last draw."""
        return torch.distributions.kl_divergence(self.drawn_from, torch.distributions.Normal(0.0, 1.0)).mean()


class Residual(nn.Module):
    def __init__(self, width, config):
        super().__init__()
        self.block = nn.Sequential(*_block(width, width, config["activation"]), *_block(width, width, "identity"))
        self.after = nn.ReLU() if config["arch"] == "v1" else nn.Identity()

    def forward(self, x):
        return self.after(x + self.block(x))


def _residuals(width, config):
    return nn.Sequential(*(Residual(width, config) for _ in range(config["residuals"])))


def _residual_views(residuals, of):
    views = {}
    for k, each in enumerate(residuals):
        views |= _series_views(f"residuals.{k}", [each.block[:3], each.block[3:]], of)
    return views


class Doubling(nn.Module):
    """A stage that ends in `upsample1`, `upsample2`, ..."""

    def add_ups(self, widths, activation):
        self.ups = [_up(*pair, activation) for pair in itertools.pairwise(widths)]
        for k, up in enumerate(self.ups):
            self.add_module(f"upsample{k + 1}", up)

    def doubled(self, x):
        return nn.Sequential(*self.ups)(x)


class Root(Doubling):
    """From z and c to features at 64 pixels."""

    def __init__(self, config):
        super().__init__()
        activation, self.condition = config["activation"], config["condition"] if "size" in config["text"] else 0
        self.halves, self.is_z_first = _halves(activation), config["arch"] == "v1"
        outputs = 16 * config["widths"][0] * self.halves
        linear = nn.Linear(config["noise"] + self.condition, outputs, bias=False)
        self.fc = nn.Sequential(linear, nn.BatchNorm1d(outputs), _ACTIVATIONS[activation]())
        self.add_ups(config["widths"], activation)

    def features(self, z, c):
        inputs = z if c is None else torch.cat([z, c] if self.is_z_first else [c, z], 1)
        return self.doubled(self.fc(inputs).view(len(z), -1, 4, 4))

    def views(self, of):

        weight = of(self.fc[0].weight).T
        weight = weight if self.is_z_first else torch.cat([weight[self.condition :], weight[: self.condition]])
        joint = {"weight": weight} | _norm_views(self.fc[1], of)
        joint = {name: each.unflatten(-1, (self.halves, -1, 16)).mT.flatten(-3) for name, each in joint.items()}
        joint["weight"] = joint["weight"][None, None]
        return _under("joint", joint) | _series_views("ups", self.ups, of)


class StageOne(Root):
    def __init__(self, config):
        super().__init__(config)
        self.ca_net, self.img = Augmentation(config), _image(config["widths"][-1])

    def forward(self, embeddings, z, draws):
        return [self.img(self.features(z, self.ca_net(embeddings, draws[0])))]

    def views(self, of):
        own = _under("augmentation", _linear_views(self.ca_net.fc, of)) | _under("image", _block_views(self.img, of))
        return _under("stages.0", super().views(of) | own)


class StageTwo(Doubling):
    def __init__(self, config):
        super().__init__()
        width, activation = config["later_width"], config["activation"]
        self.STAGE1_G, self.ca_net = StageOne(config), Augmentation(config)
        downs = [*_block(width, 2 * width, activation, 4), *_block(2 * width, 4 * width, activation, 4)]
        self.encoder = nn.Sequential(_conv(3, width), nn.ReLU(), *downs)
        self.tiled = range(4 * width, 4 * width + config["condition"])
        self.hr_joint = _block(self.tiled.stop, 4 * width, activation)
        self.residual = _residuals(4 * width, config)
        widths = [4 * width, 2 * width, width, width // 2, width // 4][: 5 if config["size"] == 256 else 4]
        self.add_ups(widths, activation)
        self.img = _image(widths[-1])

    def forward(self, embeddings, z, draws):
        with torch.no_grad():
            (sketch,) = self.STAGE1_G.eval()(embeddings, z, draws)
        x = self.encoder(sketch)
        x = self.hr_joint(torch.cat([x, _tiled(self.ca_net(embeddings, draws[1]), x)], 1))
        return [sketch, self.img(self.doubled(self.residual(x)))]

    def views(self, of):
        own = _under("augmentation", _linear_views(self.ca_net.fc, of))
        own |= _series_views("encoder", [self.encoder[:2], self.encoder[2:5], self.encoder[5:]], of)
        own |= _under("joint", _block_views(self.hr_joint, of, self.tiled)) | _residual_views(self.residual, of)
        own |= _series_views("ups", self.ups, of) | _under("image", _block_views(self.img, of))
        is_frozen = of(self.STAGE1_G.img[0].weight) is None
        return _under("stages.1", own) | ({} if is_frozen else self.STAGE1_G.views(of))


class Branch(nn.Module):
    def __init__(self, config, inputs, outputs):
        super().__init__()
        self.tiled = range(config["condition"] if "size" in config["text"] else config["noise"])
        self.jointConv = _block(len(self.tiled) + inputs, inputs, config["activation"])
        self.residual, self.upsample = _residuals(inputs, config), _up(inputs, outputs, config["activation"])

    def forward(self, x, vector):
        return self.upsample(self.residual(self.jointConv(torch.cat([_tiled(vector, x), x], 1))))

    def views(self, of):
        joint = _under("joint", _block_views(self.jointConv, of, self.tiled))
        return joint | _residual_views(self.residual, of) | _series_views("ups", [self.upsample], of)


class Tree(nn.Module):
    """StackGAN++."""

    def __init__(self, config):
        super().__init__()
        widths = [config["widths"][-1], config["later_width"], config["later_width"] // 2]
        widths = widths[: [64, 128, 256].index(config["size"]) + 1]
        self.ca_net = Augmentation(config) if "size" in config["text"] else None
        self.stages = [Root(config), *(Branch(config, *pair) for pair in itertools.pairwise(widths))]
        self.heads = [nn.Sequential(OrderedDict(img=_image(width))) for width in widths]
        for k, (stage, head) in enumerate(zip(self.stages, self.heads, strict=True)):
            self.add_module(f"h_net{k + 1}", stage)
            self.add_module(f"img_net{k + 1}", head)

    def forward(self, embeddings, z, draws):
        c = self.ca_net(embeddings, draws[0]) if self.ca_net else None
        features = [self.stages[0].features(z, c)]
        for branch in self.stages[1:]:
            features.append(branch(features[-1], z if c is None else c))
        return [head(x) for head, x in zip(self.heads, features, strict=True)]

    def views(self, of):
        views = _under("stages.0.augmentation", _linear_views(self.ca_net.fc, of)) if self.ca_net else {}
        for k, (stage, head) in enumerate(zip(self.stages, self.heads, strict=True)):
            views |= _under(f"stages.{k}", stage.views(of) | _under("image", _block_views(head.img, of)))
        return views


def random_generator(config, seed=0):
    """In evaluation, with every weight and statistic random and the images neither flat nor saturated."""
    torch.manual_seed(seed)
    generator = (Tree if config["arch"] == "v2" else StageOne if config["size"] == 64 else StageTwo)(config)
    for layer in generator.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for scale, shift in ((layer.weight, layer.bias), (layer.running_var, layer.running_mean)):
                nn.init.uniform_(scale, 0.6, 1.4)
                nn.init.normal_(shift, 0.0, 0.2)
        elif isinstance(layer, nn.Conv2d):
            gain = 0.4 if layer.out_channels == 3 else 1.2
            nn.init.normal_(layer.weight, 0.0, gain * layer.weight[0].numel() ** -0.5)
    return generator.eval()


def native_model(config, generator, centre=0.0, spread=1.0):
    """The same generator in pixelrs, where embeddings are first standardised by `centre` and `spread`."""
    tensors = generator.views(torch.Tensor.detach)
    if size := config["text"].get("size"):
        tensors |= {"standard.centre": torch.zeros(size) + centre, "standard.spread": torch.zeros(size) + spread}
    arrays = {name: tensor.float().contiguous().numpy().copy() for name, tensor in tensors.items()}
    return StackGAN(_native.Checkpoint(StackGAN.KIND, config, arrays), None)


def sample(generator, config, embeddings, count, seed):
    """Each stage's `[count,H,W,3]` pixel values before rounding, from the noise that `seed` gives pixelrs."""
    z_size, c_size = config["noise"], config["condition"]
    noise = _native.StackGan.noise(seed, count, z_size + 2 * c_size)
    z, *draws = noise.split([z_size, c_size, c_size], 1)
    with torch.no_grad():
        return [(images.permute(0, 2, 3, 1).numpy() + 1) * 127.5 for images in generator(embeddings, z, draws)]


def _logit_views(conv, of):
    return {"weight": of(conv.weight).permute(2, 3, 1, 0), "bias": of(conv.bias)}


def _cross_entropy(logits, target):
    return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target))


class PublishedDiscriminator(nn.Module):
    def __init__(self, config, size):
        super().__init__()
        self.is_v1, embedding, condition = config["arch"] == "v1", config["text"].get("size"), config["condition"]
        widths = {64: [64, 128, 256, 512], 128: [64, 128, 256, 512, 1024, 512]}[size]
        blocks = [_block(a, b, "leaky", 4 if b > a else 3) for a, b in itertools.pairwise(widths)]
        self.trunk = nn.Sequential(nn.Sequential(_conv(3, 64, 4), nn.LeakyReLU(0.2)), *blocks)
        self.reduce = nn.Linear(embedding, condition) if self.is_v1 else None
        self.fuse = _block(512 + condition, 512, "leaky", 1 if self.is_v1 else 3) if embedding else None
        self.conditional = nn.Conv2d(512, 1, 4) if embedding else None
        self.unconditional = None if self.is_v1 else nn.Conv2d(512, 1, 4)

    def paired(self, features, embeddings, mean, target):
        if not self.conditional:
            return 0.0
        text = functional.leaky_relu(self.reduce(embeddings), 0.2) if self.is_v1 else mean
        return _cross_entropy(self.conditional(self.fuse(torch.cat([features, _tiled(text, features)], 1))), target)

    def alone(self, features, target):
        return _cross_entropy(self.unconditional(features), target) if self.unconditional else 0.0

    def own_loss(self, real, fake, embeddings, mean):
        """The wrong image for a caption is the one before its own in the batch."""
        real, fake = self.trunk(real), self.trunk(fake)
        wrong = torch.cat([real[-1:], real[:-1]])
        r, w, f = (self.paired(x, embeddings, mean, target) for x, target in ((real, 1), (wrong, 0), (fake, 0)))
        if self.is_v1:
            return r + (w + f) / 2
        return r + w + f + self.alone(real, 1) + self.alone(fake, 0) + (self.alone(wrong, 1) if self.fuse else 0.0)

    def generator_loss(self, fake, embeddings, mean):
        features = self.trunk(fake)
        return self.paired(features, embeddings, mean, 1) + self.alone(features, 1)

    def views(self, of):
        views = _series_views("trunk", self.trunk, of)
        if self.reduce:
            views |= _under("reduce", _linear_views(self.reduce, of))
        if self.conditional:
            views |= _under("fuse", _block_views(self.fuse, of, range(512, self.fuse[0].in_channels)))
            views |= _under("conditional", _logit_views(self.conditional, of))
        return views | (_under("unconditional", _logit_views(self.unconditional, of)) if self.unconditional else {})


def _contrastive(predicted, embeddings):
    if embeddings is None:
        return 0.0
    scores = CONTRASTIVE_SCALE * functional.cosine_similarity(predicted[:, None], embeddings[None], dim=2)
    own = torch.arange(len(scores))
    return (functional.cross_entropy(scores, own) + functional.cross_entropy(scores.T, own)) / 2


class PixelDiscriminator(nn.Module):
    def __init__(self, config, widths):
        super().__init__()
        trunk = [nn.Conv2d(a, b, 4, 2, 1) for a, b in itertools.pairwise([3, *widths])]
        heads = [nn.Conv2d(widths[-1], outputs, 4) for outputs in (1, config["text"].get("size")) if outputs]
        self.trunk, self.heads = (nn.ModuleList(map(nn.utils.spectral_norm, convs)) for convs in (trunk, heads))

    def forward(self, x, embeddings):
        """Scores, and the predicted embeddings if there is a head for them."""
        for conv in self.trunk:
            x = functional.leaky_relu(conv(x), 0.2)
        outputs = [head(FEATURE_GAIN * x).flatten(1) for head in self.heads]
        cosine = 0 if embeddings is None else functional.cosine_similarity(outputs[1], embeddings)
        return outputs[0][:, 0] + cosine, outputs[-1]

    def own_loss(self, real, fake, embeddings, mean):
        scores, predicted = self(torch.cat([real, fake]), None if embeddings is None else embeddings.repeat(2, 1))
        on_real, on_fake = scores.chunk(2)
        hinge = (1 - on_real).relu().mean() + (1 + on_fake).relu().mean()
        return hinge + MATCHING_WEIGHTS["discriminator"] * _contrastive(predicted[: len(real)], embeddings)

    def generator_loss(self, fake, embeddings, mean):
        scores, predicted = self(fake, embeddings)
        return MATCHING_WEIGHTS["generator"] * _contrastive(predicted, embeddings) - scores.mean()

    def views(self, of):
        views, convs = {}, {name: each for name, each in self.named_modules() if isinstance(each, nn.Conv2d)}
        for k, (name, conv) in enumerate(convs.items()):
            views |= {f"{name}.weight": of(conv.weight_orig).permute(2, 3, 1, 0), f"{name}.bias": of(conv.bias)}
            views |= {} if of(conv.weight_u) is None else {f"directions.{k}": of(conv.weight_u)}
        return views


def colour_change(smaller, larger):
    def moments(images):
        pixels = images.flatten(2)
        return pixels.mean(2), torch.stack([torch.cov(each, correction=0) for each in pixels])

    (mean, covariance), (new_mean, new_covariance) = moments(smaller.detach()), moments(larger)
    return functional.mse_loss(new_mean, mean) + 5 * functional.mse_loss(new_covariance, covariance)
