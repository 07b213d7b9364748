"""GPUs with their sustained rates, and the time that counted work takes on them. docs/planner.md has the sources."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from deepspeed_alst.kernels.base import Capability
from deepspeed_alst.planner.ledger import Counts

GIB = 2**30
LAUNCH_SECONDS = 12e-6  # of the host, for a kernel started from Python
NETWORK = 40e9  # bytes a second for each GPU between nodes: assumed, four fifths of 400 Gbit/s
HOST_BANDWIDTH = 200e9  # bytes a second of a node's memory, for an offloaded optimizer: assumed


@dataclass(frozen=True)
class Card:
    """Products are in TFLOP/s, and the rest in bytes or bytes a second. Links count one direction."""

    name: str
    capability: Capability
    memory: float
    products: float
    fp32_products: float
    attention: Mapping[str, tuple[float, float]]  # forward and backward, by back end
    bandwidth: float
    nvlink: float
    pcie: float
    peak: float = 0  # the data sheet's rate for dense products in bf16

    def rate(self, kernel: str) -> float:
        """FLOP/s of a key of `Counts.flops`, such as "products" or "cudnn backward"."""
        fp32, name = kernel.startswith("fp32 "), kernel.removeprefix("fp32 ")
        if name == "products":
            return 1e12 * (self.fp32_products if fp32 else self.products)
        backend, direction = name.rsplit(" ", 1)
        # Back ends with no published rate on this card are assumed to run at a share of FlashAttention-2's.
        share = {"efficient": 0.5, "flex": 0.85}.get(backend, 1.0)
        rate = share * self.attention.get(backend, self.attention["torch_flash"])[direction == "backward"]
        return 1e12 * (min(rate, self.fp32_products) if fp32 else rate)

    def seconds(self, counts: Counts, gpus_per_node: int) -> dict[str, float]:
        """The GPU's time by part. No exchange is taken to overlap compute."""
        flops = {kernel: count / self.rate(kernel) for kernel, count in counts.flops.items()}
        products = sum(flops.pop(kernel, 0.0) for kernel in ("products", "fp32 products"))
        links = {span: self.nvlink if span <= gpus_per_node else NETWORK for span in counts.sent}
        return {
            "attention": sum(flops.values()),
            "products": products,
            "memory traffic": counts.bytes_moved / self.bandwidth,
            "exchange": sum(count / links[span] for span, count in counts.sent.items()),
        }

    def step_seconds(self, counts: Counts, gpus_per_node: int, zero: float = 0) -> dict[str, float]:
        """`seconds`, and the wait for what runs beside a GPU's work: launches, offload, and ZeRO's `zero` seconds."""
        parts = self.seconds(counts, gpus_per_node)
        beside = {
            "launches": counts.launches * LAUNCH_SECONDS,
            "offload": 2 * counts.offloaded / self.pcie,
            "ZeRO": zero,
        }
        if self.capability is None:
            return parts | beside
        slowest = max(beside, key=beside.__getitem__)
        return parts | {f"waiting for {slowest}": max(beside[slowest] - sum(parts.values()), 0)}


# One core, with a disk in place of PCIe. These rough rates only rank plans.
_CPU = Card("CPU", None, 0, 0.06, 0.06, {"torch_flash": (0.03, 0.03)}, 20e9, 1e9, 2e9)
_H100 = Card(
    "H100",
    capability=(9, 0),
    memory=80 * GIB,
    products=680,
    fp32_products=46,
    attention={
        "torch_flash": (335, 322),
        "cudnn": (539, 516),
        "flash_attention_3": (616, 561),
        "flash_attention_4": (616, 561),
    },
    bandwidth=2.5e12,
    nvlink=300e9,
    pcie=40e9,
    peak=989,
)
CARDS = {
    card.name: card
    for card in (
        Card("A100", (8, 0), 80 * GIB, 232, 13, {"torch_flash": (228, 196)}, 1.5e12, 200e9, 20e9, peak=312),
        _H100,
        replace(_H100, name="H200", memory=141 * GIB, bandwidth=3.6e12),
        Card(
            "B200",
            capability=(10, 0),
            memory=180 * GIB,
            products=1494,
            fp32_products=52,
            attention={"torch_flash": (335, 322), "cudnn": (1241, 1130), "flash_attention_4": (1613, 1469)},
            bandwidth=6.0e12,
            nvlink=600e9,
            pcie=40e9,
            peak=2250,
        ),
    )
}


def card_like(capability: Capability) -> Card:
    """The newest that is no newer, or else the oldest."""
    older = [card for card in CARDS.values() if capability and card.capability and card.capability <= capability]
    return max(older, key=lambda card: card.capability or (), default=CARDS["A100"]) if capability else _CPU


def card_named(device_name: str) -> Card | None:
    """The card behind a name such as "NVIDIA H100 80GB HBM3"."""
    return next((CARDS[word] for word in re.findall(r"\w+", device_name.upper()) if word in CARDS), None)
