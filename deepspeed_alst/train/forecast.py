"""Asks the planner whether a run fits the machine that it is on, before any weight is loaded."""

import copy
import math
import os
import shutil
from typing import NamedTuple

import torch

from deepspeed_alst.config import compute_dtype, read_settings
from deepspeed_alst.corpus.packing import Rows
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.loading.model import build_skeleton
from deepspeed_alst.models.vision.media import PIXELS
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.planner.command.estimate import Cluster, Estimator
from deepspeed_alst.planner.command.report import assess, verdict
from deepspeed_alst.planner.costs.cards import card_named
from deepspeed_alst.planner.costs.utilization import ModelFlops
from deepspeed_alst.planner.job.free_memory import free_on_host
from deepspeed_alst.train.spec import RunSpec


class Forecast(NamedTuple):
    """A `Forecast` has a `text` that says whether the run fits.

    `flops` predicts the work of any documents. Without a plan, it counts their tokens. `peak_flops` is what all cards
    together can do in a second, if the card is known.
    """

    text: str
    flops: ModelFlops = ModelFlops(per_token=1)
    peak_flops: float | None = None


def forecast(spec: RunSpec, corpus: Rows, world_size: int, ranks_on_node: int) -> Forecast:
    """Predicts how the run will do on `corpus`. It is only a prediction, so a failure is reported and never raised."""
    config = spec.deepspeed_config
    try:
        settings = read_settings(config)
        cluster = _this_cluster(world_size, ranks_on_node, settings.activation_offload.nvme_path)
        patches = _most_image_patches(spec, corpus)
        estimator = Estimator(copy.deepcopy(spec.model_config), cluster, Lora.from_flags(spec.args), patches)
        answer = assess(estimator, config, spec.args.max_length)
        profile = estimator.meta_model(compute_dtype(config)).profile(settings)
    except Exception as error:
        return Forecast(f"Plan: none could be made. {type(error).__name__}: {error}")

    text = f"Plan: {verdict(answer, cluster)}"
    if patches:
        text += f" That is for rows full of images of {patches:,} patches, the most in the data."
    if not answer["fits"]:
        text += " `deepspeed-alst plan` lists the changes that would fit more."
    peak_flops = None if cluster.card is None else 1e12 * cluster.card.peak * world_size
    return Forecast(text, ModelFlops.of(profile), peak_flops)


def _most_image_patches(spec: RunSpec, corpus: Rows) -> int | None:
    """Returns the most patches that the vision tower encodes at once for the data's largest image or video, if any."""
    inputs = corpus.largest_media_inputs()
    if not inputs:
        return None
    tower = Tower.of(build_skeleton(spec.model_config, spec.args.trust_remote_code))
    if tower is None:
        return None
    modality = "image" if PIXELS["image"] in inputs else "video"
    return max(tower.items(modality, inputs, torch.empty(0)).patches)


def _this_cluster(world_size: int, ranks_on_node: int, offload_folder: str | None) -> Cluster:
    """Describes the job's hardware to the planner, taking every node to be like this one."""
    host_memory = free_on_host()
    disk = math.inf
    if offload_folder and os.path.isdir(offload_folder):
        disk = shutil.disk_usage(offload_folder).free
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        device_memory: float = gpu.total_memory
        card = card_named(gpu.name)
        capability = (gpu.major, gpu.minor)
    else:
        device_memory = host_memory / ranks_on_node
        card = None
        capability = None
    return Cluster(
        gpus=world_size,
        gpu_memory=device_memory,
        gpus_per_node=ranks_on_node,
        host_memory=host_memory,
        disk=disk,
        card=card,
        capability=capability,
    )
