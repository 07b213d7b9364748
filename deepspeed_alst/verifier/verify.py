"""Comparing a prepared model with plain transformers, on every parameter's gradient."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.config import read_settings
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.models.intercept.attention import is_intercepted
from deepspeed_alst.models.intercept.mixers import mixer_mode, sharded_mixers
from deepspeed_alst.models.structure.families import BY_FRAME, EXACT, check_model
from deepspeed_alst.models.structure.parts import find_parts
from deepspeed_alst.models.vision import tower
from deepspeed_alst.models.vision.media import PIXELS, arguments_of
from deepspeed_alst.parallel.collectives import sum_across
from deepspeed_alst.runtime.prepare import prepare
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.verifier.media import UNSHARDED, loss_apart, media_cases
from deepspeed_alst.verifier.ranks import RankError, Ranks
from deepspeed_alst.verifier.shrink import VOCABULARY, build, shrink

TOLERANCE = 1e-4
_DIFFERENT = "its loss or gradients differ from plain transformers"
_SECTION = {"tiled_mlp": 7, "tiled_loss": 5, "allow_unverified_model": True}


class Verdict(NamedTuple):
    """`text` is "exact" or a reason, and `error` the largest relative one."""

    text: str
    error: float = torch.nan
    mixers: str | None = None  # "sharded" or "gathered", if the model has any


def verify(
    ranks: Ranks, config: PreTrainedConfig, trust_remote_code: bool = False, kind: Any = None, **section: Any
) -> Verdict:
    """On text, with a shrunken copy of the architecture. `kind` is the auto class that builds it."""
    return _on_ranks(ranks, _compare, config, trust_remote_code, kind, {**_SECTION, "size": ranks.size, **section})


def verify_media(ranks: Ranks, config: PreTrainedConfig, trust_remote_code: bool = False) -> dict[str, Verdict]:
    """By modality, for a model that is exact on text. Videos are first tried with their frames apart."""
    found: dict[str, Verdict] = {}
    section = {**_SECTION, "size": ranks.size, "tiled_mlp": 3}  # Some tiles then hold nothing but an image.
    common = (ranks, _compare_media, config, trust_remote_code, section)
    for modality, by_frame in (("image", False), ("video", True), ("video", False)):
        if modality not in found or found[modality].text not in (EXACT, BY_FRAME):
            found[modality] = _on_ranks(*common, modality, by_frame)
    return {modality: verdict for modality, verdict in found.items() if verdict.text}


def _on_ranks(ranks: Ranks, compare: Callable[..., Verdict], config: PreTrainedConfig, *args: Any) -> Verdict:
    try:
        tiny = shrink(config)
    except Exception as error:
        return Verdict(f"its config does not shrink to a tiny size ({_brief(repr(error))})")
    try:
        return ranks.run(compare, tiny, *args, timeout=120)[0]
    except RankError as failure:
        fault = next(fault for fault in failure.errors if fault)
        if fault.startswith("ValueError"):
            return Verdict(_brief(fault))
        ranks.close()  # They may have failed in different collectives.
        return Verdict(f"its own code fails on a shard ({_brief(fault)})")


def relative_errors(got: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """By name. A tensor that should be zero, such as a key bias's gradient, is measured against the largest one."""
    floor = max(1e-3 * max(float(tensor.norm()) for tensor in expected.values()), 1e-30)
    errors = {name: (got[name] - tensor).norm() / max(float(tensor.norm()), floor) for name, tensor in expected.items()}
    return {name: float(error.nan_to_num(torch.inf)) for name, error in errors.items()}


def _compare(config: PreTrainedConfig, trust_remote_code: bool, kind: Any, section: dict[str, Any]) -> Verdict:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    try:
        plain = build(config, trust_remote_code, kind)
        model = copy.deepcopy(plain)
    except Exception as error:
        return Verdict(f"a tiny copy cannot be built ({_brief(repr(error))})")
    check_model(model, read_settings({"sequence_parallel": section}))
    worst = 0.0
    for case in (_packed_case, _padded_case):
        try:
            batch, expected_loss, expected = case(plain)
        except Exception as error:
            return Verdict(f"a tiny copy does not run in plain transformers ({_brief(repr(error))})")
        worst = max(worst, _worst_error(model, section, batch, expected_loss, expected))
    mixers = mixer_mode(sharded_mixers(find_parts(model).layers, prepared_of(model).state.gathers_mixers))
    return Verdict(EXACT if worst <= TOLERANCE else _DIFFERENT, worst, mixers)


def _compare_media(
    config: PreTrainedConfig, trust_remote_code: bool, section: dict[str, Any], modality: str, by_frame: bool
) -> Verdict:
    """Its text is empty if the model takes no such input."""
    plain = build(config, trust_remote_code, transformers.AutoModelForImageTextToText)
    model, worst = copy.deepcopy(plain), 0.0
    if PIXELS[modality] not in arguments_of(plain.forward):
        return Verdict("")
    if not (found := tower.Tower.of(model)) or tower.FEATURES not in arguments_of(plain.forward):
        return Verdict("its forward takes no precomputed features")
    for name in (name for name in arguments_of(plain.forward) if name in UNSHARDED[modality]):
        return Verdict(f"its batches have {name}, which cannot be sharded")
    try:
        cases = [(batch, loss_apart(plain, documents)) for batch, documents in media_cases(plain, modality)]
        results = [(batch, loss.item(), _gradients(plain, loss)) for batch, loss in cases]
    except Exception as error:
        return Verdict(f"no {modality} could be made for a tiny copy ({_brief(repr(error))})")

    def refuse_in_decoder_pass(module: nn.Module, args: Any) -> None:
        if is_intercepted(model.config):  # Under ZeRO-3, replicas without images would not gather it.
            raise ValueError(f"its forward calls {type(module).__name__} outside get_{modality}_features")

    for module in found.modules:
        module.register_forward_pre_hook(refuse_in_decoder_pass)
    with patch_attribute(tower, "media_verdict", lambda *_: BY_FRAME if by_frame else EXACT):
        for result in results:
            worst = max(worst, _worst_error(model, section, *result))
    return Verdict(
        _DIFFERENT if worst > TOLERANCE else BY_FRAME if by_frame and "video_grid_thw" in cases[0][0] else EXACT, worst
    )


def _worst_error(
    model: Any, section: dict[str, Any], batch: dict[str, Any], expected_loss: float, expected: dict[str, Tensor]
) -> float:
    errors = []
    untiled = {key: value for key, value in section.items() if key != "tiled_mlp"}  # so that layers keep everything
    for keys in ({"activation_checkpointing": True, **section}, untiled):
        group = prepare(model, {"sequence_parallel": keys}).topology.sequence
        loss = model(**batch).loss
        got = {name: sum_across(grad, group) for name, grad in _gradients(model, loss).items()}
        errors += [abs(loss.item() / expected_loss - 1), *relative_errors(got, expected).values()]
    return max(errors)


def _packed_case(plain: Any) -> tuple[dict[str, Any], float, dict[str, Tensor]]:
    """A row of three documents and a left-padded row, against each document run alone."""
    ids = _tokens(31)
    lengths, padding = [9, 15, 7, 26], 5
    mask = torch.ones_like(ids)
    mask[1, :padding] = 0
    positions = torch.zeros_like(ids).masked_scatter(mask.bool(), torch.cat([torch.arange(n) for n in lengths]))
    losses = [
        F.cross_entropy(plain(input_ids=document[None], use_cache=False).logits[0, :-1], document[1:], reduction="none")
        for document in ids[mask.bool()].split(lengths)
    ]
    loss = torch.cat(losses).mean()
    batch: dict[str, Any] = {
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": positions,
        "labels": ids.masked_fill(mask == 0, IGNORE),
    }
    if hasattr(plain.config.get_text_config(), "output_router_logits"):
        batch["output_router_logits"] = False
    return batch, loss.item(), _gradients(plain, loss)


def _padded_case(plain: nn.Module) -> tuple[dict[str, Any], float, dict[str, Tensor]]:
    """A right-padded batch without positions, against the model's own loss, router losses included."""
    ids = _tokens(23)
    mask = torch.ones_like(ids)
    mask[0, 14:] = 0
    batch: dict[str, Any] = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, IGNORE)}
    if any("experts" in name or "moe" in name for name, _ in plain.named_parameters()):
        batch["output_router_logits"] = True
    loss = plain(**batch, use_cache=False).loss
    return batch, loss.item(), _gradients(plain, loss)


def _tokens(length: int) -> Tensor:
    return torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(length))


def _gradients(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    model.zero_grad()
    loss.backward()
    return {
        name: torch.zeros_like(param) if param.grad is None else param.grad for name, param in model.named_parameters()
    }


def _brief(text: str) -> str:
    """One line of an error, fit for a table."""
    line = " ".join(text.removeprefix("ValueError: ").split()).replace("|", "/")
    return line.split(". ")[0].rstrip(".")[:140]
