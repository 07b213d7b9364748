"""A vision tower with its projector: which modules those are, and what memory they take."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from deepspeed_alst.activations.plan import TowerNeed
from deepspeed_alst.batch.documents import Documents
from deepspeed_alst.models.structure.families import BY_FRAME, EXACT, media_verdict
from deepspeed_alst.models.structure.parts import find_parts
from deepspeed_alst.models.vision.media import PIXELS, Media, arguments_of
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.transformers import attention_name, install_recording_hooks
from deepspeed_alst.zero.hooks import parameters_of

FEATURES = "mm_encoder_outputs"  # the argument by which a model takes the tower's results in place of pixels


class Tower:
    """`owner` is the module that has `get_image_features`."""

    def __init__(self, model: PreTrainedModel, owner: nn.Module) -> None:
        self._model, self.owner, self._parts = model, owner, find_parts(model)
        self._config = getattr(model.config, "vision_config", None)

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Tower | None":
        owners = [part for part in (model, *model.children()) if hasattr(type(part), "get_image_features")]
        return cls(model, owners[-1]) if owners else None

    @functools.cached_property
    def modules(self) -> list[nn.Module]:
        """All weights outside the decoder and the head. The last holds those that lie loose in the model."""
        decoder, found, loose = self._parts.decoder, [], nn.ParameterList()
        for holder in (part for part in self._model.modules() if part is not decoder and decoder in part.modules()):
            loose.extend(holder.parameters(recurse=False))
            found += [
                each for each in holder.children() if each is not self._parts.head and decoder not in each.modules()
            ]
        return [*found, loose]

    @functools.cached_property
    def layers(self) -> list[nn.Module]:
        return [
            part for each in self.modules for part in each.modules() if isinstance(part, GradientCheckpointingLayer)
        ]

    @property
    def stacks(self) -> list[nn.Module]:
        """The modules that have layers. A projector that lies beside them is none."""
        return [each for each in self.modules if any(part in self.layers for part in each.modules())]

    @property
    def adds_between_layers(self) -> bool:
        """Whether the decoder takes features at several depths. A layer's input then cannot be rebuilt."""
        return any("deepstack" in name for name in arguments_of(type(self._parts.decoder).forward))

    def encoder(self, modality: str) -> Callable[..., Any] | None:
        return getattr(self.owner, f"get_{modality}_features", None)

    def placeholder(self, modality: str) -> int | None:
        """Some models, such as GLM-4V, have a video token but put a video's features at the image token."""
        find: Any = getattr(self.owner, "get_placeholder_mask", None)
        if modality == "video" and find and "video_features" in arguments_of(find):
            ids = torch.tensor([[self.placeholder("image") or 0]])
            modality = "image" if find(ids, torch.empty(1, 1, 1))[1].any() else modality
        return getattr(self._model.config, f"{modality}_token_id", None)

    def arguments(self) -> set[str]:
        """Those that describe images and videos, and that a shard's forward does not get. Other pixels are none."""
        names = [name for encoder in filter(None, map(self.encoder, PIXELS)) for name in arguments_of(encoder)[1:]]
        names += arguments_of(self.owner.get_rope_index) if hasattr(self.owner, "get_rope_index") else []  # type: ignore[arg-type]
        return {name for name in names if "token_type" not in name and "pixel_values" not in name} | {*PIXELS.values()}

    def read(self, call: Mapping[str, Any], documents: Documents, allow_unverified: bool) -> dict[str, Media]:
        """The call's media, by modality. Raises `ValueError` unless they can be trained on exactly."""
        found = {}
        for modality, name in PIXELS.items():
            if name not in call or not len(call[name]):
                continue
            verdict, encoder = media_verdict(self._model, modality), self.encoder(modality)
            if verdict not in (EXACT, BY_FRAME) and not allow_unverified:
                raise ValueError(
                    f"{type(self._model).__name__} is not known to train exactly on {modality}s: {verdict}."
                )
            if (
                not encoder
                or self.placeholder(modality) is None
                or FEATURES not in arguments_of(type(self.owner).forward)
            ):
                raise ValueError(f"The model takes no {modality} features at placeholder tokens, so {name} is refused.")
            if "input_ids" not in call:
                raise ValueError(f"{name} needs input_ids, which show where its features go. Drop inputs_embeds.")
            self._check_norms()
            for module in self.modules:  # Before the model is checked, which new hooks would bring on again.
                install_recording_hooks(module)
            marked = call["input_ids"].cpu() == self.placeholder(modality)
            if (marked & ~documents.real).any():
                raise ValueError(f"Some {modality} tokens lie on padding. Set attention_mask to 1 on all of them.")
            found[modality] = self.items(modality, call, marked.flatten().nonzero().flatten())
        return found

    def items(self, modality: str, call: Mapping[str, Any], slots: Tensor) -> Media:
        name, encoder = PIXELS[modality], self.encoder(modality)
        arguments = arguments_of(encoder)[1:] if encoder else []
        given = {key: call[key] for key in (name, *arguments) if key in call}
        by_frame = media_verdict(self._model, modality) == BY_FRAME
        return Media.read(name, given, slots, self._patch_values, by_frame, "pixel_attention_mask" in arguments)

    def need(self, patches: int, largest: int, tokens: int) -> TowerNeed:
        """Of a rank that encodes `patches`, at most `largest` in one item, and sends or gets features of `tokens`.

        It is estimated from the weights' shapes: a layer saves about twice the inputs and results of its products.
        """
        weights, embedding = parameters_of(self.modules), next(self._model.get_input_embeddings().parameters())
        item, in_layers = embedding.itemsize, {id(param) for param in parameters_of(self.layers)}
        heads = getattr(self._config, "num_attention_heads", None) or getattr(self._config, "num_heads", 16)
        scores = 12 * heads * largest * (self._config is not None and attention_name(self._config) == "eager")
        layers = [2 * item * _widths(layer.parameters()) + scores for layer in self.layers] or [0]
        rest = 2 * item * _widths(each for each in weights if id(each) not in in_layers) + 16 * self._patch_values
        inputs = item * sum(min(whole_shape(next(layer.parameters()))) for layer in self.layers)
        trained = [param for param in weights if param.requires_grad]
        has_graph = any(param.requires_grad for param in (*parameters_of(self.layers), *parameters_of(self.stacks)[:1]))
        depths = 1 + len(getattr(self._config, "deepstack_visual_indexes", None) or ())
        features = tokens * whole_shape(embedding)[-1] * item * depths
        return TowerNeed(
            features=features,
            graph=patches * (sum(layers) * has_graph + rest) * bool(trained),
            fixed=3 * features + (4 + item) * sum(math.prod(whole_shape(param)) for param in trained),
            per_patch=sum(layers) * has_graph + max(layers) + rest,
            per_patch_recomputing=2 * max(layers) + inputs + rest,
            largest=largest,
        )

    @property
    def _patch_values(self) -> int:
        side = getattr(self._config, "patch_size", 14)
        return 3 * (side**2 if isinstance(side, int) else math.prod(side))

    def _check_norms(self) -> None:
        for part in (part for module in self.modules for part in module.modules()):
            if "BatchNorm" in type(part).__name__ and part.training:
                raise ValueError("The tower's batch norms would see only some of the images. Put it in eval() mode.")


def _widths(weights: Any) -> int:
    return sum(sum(shape) for shape in map(whole_shape, weights) if len(shape) == 2)
