"""What the planner says of this run on the machine that it is on, before any weight is loaded."""

import argparse
import copy
import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from deepspeed_alst.config import compute_dtype, read_settings
from deepspeed_alst.corpus.packing import Rows
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.structure.families import model_class
from deepspeed_alst.models.vision.media import PIXELS
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.planner.cards import card_named
from deepspeed_alst.planner.estimate import Cluster, Estimator
from deepspeed_alst.planner.free_memory import free_on_host
from deepspeed_alst.planner.report import assess, verdict
from deepspeed_alst.planner.utilization import model_flops


class Forecast(NamedTuple):
    """`text` says whether the run fits. On a known card, `utilization` gives a step's MFU."""

    text: str
    utilization: Callable[[Sequence[int], float], float] | None = None  # of its documents' lengths and its seconds


def forecast(
    args: argparse.Namespace,
    model: PreTrainedConfig,
    config: Mapping[str, Any],
    ranks: int,
    per_node: int,
    corpus: Rows,
) -> Forecast:
    """It is a prediction, so it never stops the run."""
    try:
        settings = read_settings(config)
        cluster = _this_cluster(ranks, per_node, settings.activation_offload.nvme_path)
        patches = _patches(model, corpus.largest_image(), args.trust_remote_code)
        estimator = Estimator(copy.deepcopy(model), cluster, Lora.from_flags(args), patches)
        answer = assess(estimator, config, args.max_length)
        profile = estimator.meta_model(compute_dtype(config)).profile(settings)
    except Exception as error:
        return Forecast(f"Plan: none could be made. {type(error).__name__}: {error}")
    cure = "" if answer["fits"] else " `deepspeed-alst plan` lists the changes that would fit more."
    images = f" That is for rows full of images of {patches:,} patches, the most in the data." if patches else ""
    text = f"Plan: {verdict(answer, cluster)}{images}{cure}"
    if cluster.card is None:
        return Forecast(text)
    peak = 1e12 * cluster.card.peak * ranks
    return Forecast(text, lambda lengths, seconds: model_flops(profile, lengths) / seconds / peak)


def _patches(config: PreTrainedConfig, image: Mapping[str, Any], trust_remote_code: bool) -> int | None:
    """The most that the tower encodes at once for this image."""
    if not image:
        return None
    with torch.device("meta"):
        model = model_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    tower = Tower.of(model)
    modality = "image" if PIXELS["image"] in image else "video"
    return max(tower.items(modality, image, torch.empty(0)).patches) if tower else None


def _this_cluster(ranks: int, per_node: int, offload_folder: str | None) -> Cluster:
    host = free_on_host()
    disk = shutil.disk_usage(offload_folder).free if offload_folder and os.path.isdir(offload_folder) else math.inf
    if not torch.cuda.is_available():
        return Cluster(ranks, host / per_node, per_node, host, disk, capability=None)
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Cluster(ranks, gpu.total_memory, per_node, host, disk, card_named(gpu.name), (gpu.major, gpu.minor))
