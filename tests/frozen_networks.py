"""Tiny timm networks with random weights, which stand in for pretrained features."""

import timm
import torch
from timm.models.efficientnet import _gen_efficientnet_lite
from timm.models.resnet import BasicBlock, Bottleneck, ResNet

FAMILIES = {
    "efficientnet": lambda: _gen_efficientnet_lite("efficientnet_lite0", channel_multiplier=0.2, depth_multiplier=0.4),
    "mobilenet": lambda: timm.create_model("mobilenetv2_035"),
    "resnet": lambda: ResNet(BasicBlock, (1, 2, 1, 1), channels=(8, 12, 16, 20)),
    "bottleneck": lambda: ResNet(Bottleneck, (1, 1, 2, 1), channels=(4, 4, 6, 8)),
}


@torch.no_grad()
def random_network(family="efficientnet"):
    """Its batch norms hold the statistics of smooth random pictures, so its features neither die nor blow up."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = FAMILIES[family]()
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.uniform_(0.5, 1.0)
                layer.bias.uniform_(0.0, 1.0)
        network(torch.nn.functional.interpolate(torch.randn(16, 3, 8, 8), 64) + 0.3 * torch.randn(16, 3, 64, 64))
    return network.eval().requires_grad_(False)
