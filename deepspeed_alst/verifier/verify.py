"""Compares a prepared model with plain transformers, on the loss and on every parameter's gradient.

The reasons for refusals end up in the family table and in the manual, where they follow the model's name.
"""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from deepspeed_alst.config import read_settings
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.models.intercept.attention import is_intercepted
from deepspeed_alst.models.intercept.mixers import mixer_mode, sharded_mixers
from deepspeed_alst.models.structure.families import BY_FRAME, EXACT, check_model
from deepspeed_alst.models.structure.parts import find_parts
from deepspeed_alst.models.vision.media import PIXELS, arguments_of
from deepspeed_alst.models.vision.tower import FEATURES, Tower
from deepspeed_alst.parallel.collectives import sum_across
from deepspeed_alst.runtime.prepare import prepare
from deepspeed_alst.verifier.cases import Case, gradients_of, media_cases, packed_text_case, padded_text_case
from deepspeed_alst.verifier.ranks import RankError, Ranks
from deepspeed_alst.verifier.shrink import build, shrink

TOLERANCE = 1e-4
_DIFFERENT = "its loss or gradients differ from plain transformers"
_SECTION = {"tiled_mlp": 7, "tiled_loss": 5, "allow_unverified_model": True}
# Some processors add these arguments to every batch of a modality. Our samples would pass without them, but a real
# batch would be refused.
_UNSHARDABLE_ARGUMENTS = {
    "image": ("pixel_values_local", "moe_mm_token_type_ids"),
    "video": ("video_compression_mask", "moe_mm_token_type_ids"),
}


class Verdict(NamedTuple):
    """A `Verdict` says whether a model trains exactly on one kind of input.

    Attributes:
        text: `EXACT`, `BY_FRAME`, or the reason for a refusal. It is empty if the model takes no such input.
        error: The largest relative error of the loss or of any gradient.
        mixers: "sharded" or "gathered", if the model has mixers.
    """

    text: str
    error: float = torch.nan
    mixers: str | None = None


def verify(
    ranks: Ranks, config: PreTrainedConfig, trust_remote_code: bool = False, kind: Any = None, **section: Any
) -> Verdict:
    """Returns the verdict on text for a shrunken copy of the architecture.

    `kind` is the auto class that builds the copy, and `section` holds further keys for `sequence_parallel`.
    """
    section = {**_SECTION, "size": ranks.size, **section}
    return _run_on_ranks(ranks, _compare_on_text, config, trust_remote_code, kind, section)


def verify_media(ranks: Ranks, config: PreTrainedConfig, trust_remote_code: bool = False) -> dict[str, Verdict]:
    """Returns the verdict on each modality that the model takes. The model must be exact on text."""
    section = {**_SECTION, "size": ranks.size, "tiled_mlp": 3}  # Some tiles then hold nothing but an image.

    def verify_modality(modality: str, splits_frames: bool) -> Verdict:
        return _run_on_ranks(ranks, _compare_on_media, config, trust_remote_code, section, modality, splits_frames)

    verdicts = {
        "image": verify_modality("image", splits_frames=False),
        "video": verify_modality("video", splits_frames=True),
    }
    if verdicts["video"].text not in (EXACT, BY_FRAME):
        verdicts["video"] = verify_modality("video", splits_frames=False)
    return {modality: verdict for modality, verdict in verdicts.items() if verdict.text}


def relative_errors(got: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Returns the relative error of each tensor by name, with infinity in place of NaN.

    A tensor that should be zero, such as the gradient of a key's bias, is measured against the largest tensor.
    """
    largest_norm = max(float(tensor.norm()) for tensor in expected.values())
    smallest_scale = max(1e-3 * largest_norm, 1e-30)
    errors = {}
    for name, tensor in expected.items():
        error = (got[name] - tensor).norm() / max(float(tensor.norm()), smallest_scale)
        errors[name] = float(error.nan_to_num(torch.inf))
    return errors


def _run_on_ranks(ranks: Ranks, compare: Callable[..., Verdict], config: PreTrainedConfig, *args: Any) -> Verdict:
    """Runs `compare` on the shrunken config, and turns any error into a verdict."""
    try:
        tiny_config = shrink(config)
    except Exception as error:
        return Verdict(f"its config does not shrink to a tiny size ({_first_sentence(repr(error))})")
    try:
        return ranks.run(compare, tiny_config, *args, timeout=120)[0]
    except RankError as failure:
        message = next(message for message in failure.errors if message)
        if message.startswith("ValueError"):  # This is one of our refusals, which all ranks raise together.
            return Verdict(_first_sentence(message))
        ranks.close()  # The ranks may have failed in different collectives.
        return Verdict(f"its own code fails on a shard ({_first_sentence(message)})")


def _compare_on_text(config: PreTrainedConfig, trust_remote_code: bool, kind: Any, section: dict[str, Any]) -> Verdict:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    try:
        plain = build(config, trust_remote_code, kind)
        model = copy.deepcopy(plain)
    except Exception as error:
        return Verdict(f"a tiny copy cannot be built ({_first_sentence(repr(error))})")
    check_model(model, read_settings({"sequence_parallel": section}))

    worst_error = 0.0
    for make_case in (packed_text_case, padded_text_case):
        try:
            case = make_case(plain)
        except Exception as error:
            return Verdict(f"a tiny copy does not run in plain transformers ({_first_sentence(repr(error))})")
        worst_error = max(worst_error, _worst_error(model, section, case))
    mixers = mixer_mode(sharded_mixers(find_parts(model).layers, prepared_of(model).state.gathers_mixers))
    return Verdict(EXACT if worst_error <= TOLERANCE else _DIFFERENT, worst_error, mixers)


def _compare_on_media(
    config: PreTrainedConfig, trust_remote_code: bool, section: dict[str, Any], modality: str, splits_frames: bool
) -> Verdict:
    plain = build(config, trust_remote_code, transformers.AutoModelForImageTextToText)
    model = copy.deepcopy(plain)
    parameter_names = arguments_of(plain.forward)
    if PIXELS[modality] not in parameter_names:
        return Verdict("")
    tower = Tower.of(model)
    if tower is None or FEATURES not in parameter_names:
        return Verdict("its forward takes no precomputed features")
    unshardable = [name for name in parameter_names if name in _UNSHARDABLE_ARGUMENTS[modality]]
    if unshardable:
        return Verdict(f"its batches have {unshardable[0]}, which cannot be sharded")
    try:
        cases = media_cases(plain, modality)
    except Exception as error:
        return Verdict(f"no {modality} could be made for a tiny copy ({_first_sentence(repr(error))})")

    _refuse_tower_calls_in_decoder_pass(model, tower, modality)
    worst_error = 0.0
    for case in cases:
        worst_error = max(worst_error, _worst_error(model, section, case, splits_frames))
    if worst_error > TOLERANCE:
        return Verdict(_DIFFERENT, worst_error)
    if splits_frames and "video_grid_thw" in cases[0].batch:  # Only a grid lets a video be cut into frames.
        return Verdict(BY_FRAME, worst_error)
    return Verdict(EXACT, worst_error)


def _refuse_tower_calls_in_decoder_pass(model: PreTrainedModel, tower: Tower, modality: str) -> None:
    """Makes such calls raise. Under ZeRO-3, replicas without images would not join in gathering the called module."""

    def refuse(module: nn.Module, args: Any) -> None:
        if is_intercepted(model.config):
            raise ValueError(f"its forward calls {type(module).__name__} outside get_{modality}_features")

    for module in tower.modules:
        module.register_forward_pre_hook(refuse)


def _worst_error(
    model: PreTrainedModel, section: dict[str, Any], case: Case, splits_frames: bool | None = None
) -> float:
    """Returns the largest relative error on one case, over two plans: recomputing in tiles, and keeping all."""
    recomputing = {"activation_checkpointing": True, **section}
    keeping_graphs = {key: value for key, value in section.items() if key != "tiled_mlp"}
    errors = []
    for keys in (recomputing, keeping_graphs):
        group = prepare(model, {"sequence_parallel": keys}).topology.sequence
        prepared_of(model).state.splits_frames = splits_frames
        loss = model(**case.batch).loss
        gradients = {name: sum_across(grad, group) for name, grad in gradients_of(model, loss).items()}
        errors.append(abs(loss.item() / case.loss - 1))
        errors.extend(relative_errors(gradients, case.gradients).values())
    return max(errors)


def _first_sentence(message: str) -> str:
    """Returns the start of an error's message, in a form that fits in a cell of a Markdown table."""
    line = " ".join(message.removeprefix("ValueError: ").split()).replace("|", "/")
    return line.split(". ")[0].rstrip(".")[:140]
