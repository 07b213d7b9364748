"""Lists GPUs' sustained rates, and gives the time that work takes on them. docs/planner.md has the sources."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from deepspeed_alst.kernels.base import Capability
from deepspeed_alst.planner.measuring.ledger import Counts

GIB = 2**30
LAUNCH_SECONDS = 12e-6  # The host takes this long to start a kernel from Python.
NETWORK_BANDWIDTH = 40e9  # Each GPU is assumed to send this many bytes a second between nodes: 80% of 400 Gbit/s.
HOST_BANDWIDTH = 200e9  # An offloaded optimizer is assumed to get this many bytes a second of a node's memory.
# A back end with no published rate on a card is assumed to run at FlashAttention-2's, or at this share of it.
_SHARE_OF_FLASH_2 = {"efficient": 0.5, "flex": 0.85}


@dataclass(frozen=True)
class Card:
    """A `Card` is one type of GPU. Compute rates are in TFLOP/s, and the rest in bytes or bytes a second."""

    name: str
    capability: Capability
    memory: float
    products: float  # GEMMs in bf16
    fp32_products: float
    attention: Mapping[str, tuple[float, float]]  # forward and backward, by back end
    bandwidth: float  # of its memory
    nvlink: float  # in one direction
    pcie: float  # in one direction
    peak: float = 0  # the data sheet's rate for dense GEMMs in bf16
    launch_seconds: float = LAUNCH_SECONDS

    def rate(self, kernel: str) -> float:
        """Returns the FLOP/s of a key of `Counts.flops`, such as "products" or "fp32 cudnn backward"."""
        is_fp32 = kernel.startswith("fp32 ")
        name = kernel.removeprefix("fp32 ")
        if name == "products":
            return 1e12 * (self.fp32_products if is_fp32 else self.products)
        backend, direction = name.rsplit(" ", 1)
        forward, backward = self.attention.get(backend, self.attention["torch_flash"])
        rate = _SHARE_OF_FLASH_2.get(backend, 1.0) * (backward if direction == "backward" else forward)
        if is_fp32:
            rate = min(rate, self.fp32_products)
        return 1e12 * rate

    def seconds(self, counts: Counts, gpus_per_node: int) -> dict[str, float]:
        """Returns the GPU's time for this work, by part. No exchange is taken to overlap compute."""
        by_kernel = {kernel: flops / self.rate(kernel) for kernel, flops in counts.flops.items()}
        products = by_kernel.pop("products", 0.0) + by_kernel.pop("fp32 products", 0.0)
        exchange = 0.0
        for span, sent in counts.sent.items():
            exchange += sent / (self.nvlink if span <= gpus_per_node else NETWORK_BANDWIDTH)
        return {
            "attention": sum(by_kernel.values()),
            "products": products,
            "memory traffic": counts.bytes_moved / self.bandwidth,
            "exchange": exchange,
        }

    def step_seconds(self, counts: Counts, gpus_per_node: int, zero_seconds: float = 0) -> dict[str, float]:
        """Returns `seconds`, with the wait for what runs beside a GPU's work: launches, offload and ZeRO's collectives.

        Only the slowest of those three counts, and only for as long as it outlasts the GPU's work. On a CPU nothing
        overlaps, so all three count in full.
        """
        parts = self.seconds(counts, gpus_per_node)
        overlapped = {
            "launches": counts.launches * self.launch_seconds,
            "offload": 2 * counts.offloaded / self.pcie,
            "ZeRO": zero_seconds,
        }
        if self.capability is None:
            return parts | overlapped
        slowest = max(overlapped, key=lambda name: overlapped[name])
        return parts | {f"waiting for {slowest}": max(overlapped[slowest] - sum(parts.values()), 0)}


# This is one core, with a disk in place of PCIe. Its rough rates only rank plans.
_CPU = Card(
    "CPU",
    capability=None,
    memory=0,
    products=0.06,
    fp32_products=0.06,
    attention={"torch_flash": (0.03, 0.03)},
    bandwidth=20e9,
    nvlink=1e9,
    pcie=2e9,
    launch_seconds=60e-6,  # This is what smaller tiles were measured to cost, for each operator that they add.
)
_A100 = Card(
    "A100",
    capability=(8, 0),
    memory=80 * GIB,
    products=232,
    fp32_products=13,
    attention={"torch_flash": (228, 196)},
    bandwidth=1.5e12,
    nvlink=200e9,
    pcie=20e9,
    peak=312,
)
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
_H200 = replace(_H100, name="H200", memory=141 * GIB, bandwidth=3.6e12)
_B200 = Card(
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
)
CARDS = {card.name: card for card in (_A100, _H100, _H200, _B200)}


def card_like(capability: Capability) -> Card:
    """Returns the newest listed card that is no newer than `capability`, or else the oldest. None gives a CPU."""
    if capability is None:
        return _CPU
    no_newer = [card for card in CARDS.values() if card.capability and card.capability <= capability]
    return max(no_newer, key=lambda card: card.capability or (), default=_A100)


def card_named(device_name: str) -> Card | None:
    """Returns the listed card behind a name such as "NVIDIA H100 80GB HBM3", if there is one."""
    for word in re.findall(r"\w+", device_name.upper()):
        if word in CARDS:
            return CARDS[word]
    return None
