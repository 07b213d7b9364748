"""Describes a model's vision tower: which modules belong to it, and which of a call's arguments are its input."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from deepspeed_alst.activations.plan import TowerMemory
from deepspeed_alst.batch.documents import Documents
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.models.structure.families import BY_FRAME, EXACT, media_verdict
from deepspeed_alst.models.structure.parts import contains, find_parts
from deepspeed_alst.models.vision.media import PIXELS, Media, arguments_of
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.transformers import attention_name, install_recording_hooks
from deepspeed_alst.zero.hooks import parameters_of

FEATURES = "mm_encoder_outputs"  # A model takes the tower's results under this argument, in place of pixels.


class Tower:
    """A `Tower` is a model's vision encoder, with the projector that turns its results into features for the decoder.

    `owner` is the module that has the method `get_image_features`. A modality is "image" or "video".
    """

    def __init__(self, model: PreTrainedModel, owner: nn.Module) -> None:
        self.owner = owner
        self._model = model
        self._parts = find_parts(model)
        self._config = getattr(model.config, "vision_config", None)

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Tower | None":
        """Returns the model's tower, or None if it takes no images."""
        owners = [module for module in (model, *model.children()) if hasattr(type(module), "get_image_features")]
        return cls(model, owners[-1]) if owners else None

    @functools.cached_property
    def modules(self) -> list[nn.Module]:
        """Returns modules that together hold all weights outside the decoder and the head.

        The last is a list of the weights that lie directly in a module around the decoder.
        """
        decoder = self._parts.decoder
        modules = []
        loose_weights = nn.ParameterList()
        for ancestor in self._model.modules():
            if ancestor is decoder or not contains(ancestor, decoder):
                continue
            loose_weights.extend(ancestor.parameters(recurse=False))
            for child in ancestor.children():
                if child is not self._parts.head and not contains(child, decoder):
                    modules.append(child)
        return [*modules, loose_weights]

    @property
    def submodules(self) -> list[nn.Module]:
        """Returns `modules` and every module inside them."""
        return [submodule for module in self.modules for submodule in module.modules()]

    @functools.cached_property
    def layers(self) -> list[nn.Module]:
        """Returns the encoder's transformer layers."""
        return [module for module in self.submodules if isinstance(module, GradientCheckpointingLayer)]

    @property
    def stacks(self) -> list[nn.Module]:
        """Returns those of `modules` that have layers, which leaves out a projector that lies beside the encoder."""
        return [module for module in self.modules if any(inner in self.layers for inner in module.modules())]

    @property
    def adds_between_layers(self) -> bool:
        """Tells whether the decoder takes features at several depths. A layer's input then cannot be recomputed."""
        return any("deepstack" in name for name in arguments_of(type(self._parts.decoder).forward))

    @property
    def get_rope_index(self) -> Callable[..., Any] | None:
        """Returns the model's method that gives tokens their positions on several rotary axes, if it has one."""
        return getattr(self.owner, "get_rope_index", None)

    def encoder(self, modality: str) -> Callable[..., Any] | None:
        """Returns the model's method that turns this modality's pixels into features, if it has one."""
        return getattr(self.owner, f"get_{modality}_features", None)

    def placeholder_id(self, modality: str) -> int | None:
        """Returns the id of the tokens whose embeddings this modality's features replace."""
        if modality == "video" and self._puts_videos_at_image_tokens():
            modality = "image"
        return getattr(self._model.config, f"{modality}_token_id", None)

    def media_arguments(self) -> set[str]:
        """Returns the names of the arguments that describe images and videos, which a shard's forward does not get."""
        names = []
        for modality in PIXELS:
            names += self._encoder_options(modality)
        if self.get_rope_index is not None:
            names += arguments_of(self.get_rope_index)
        # Token types are sharded. Pixels under any name but the usual two are left in the call, to be refused there.
        return {name for name in names if "token_type" not in name and "pixel_values" not in name} | {*PIXELS.values()}

    def read_media(
        self, call: Mapping[str, Any], documents: Documents, allow_unverified: bool, splits_frames: bool | None
    ) -> dict[str, Media]:
        """Returns the call's media by modality. Raises `ValueError` unless they can be trained on exactly."""
        media = {}
        for modality, pixels_name in PIXELS.items():
            if pixels_name not in call or not len(call[pixels_name]):
                continue
            self._check_modality(modality, allow_unverified)
            if "input_ids" not in call:
                raise ValueError(
                    f"{pixels_name} needs input_ids, which show where its features go. Drop inputs_embeds."
                )
            self._check_no_batch_norm_trains()
            # This comes before the model is checked, as hooks that appeared later would have it checked again.
            for module in self.modules:
                install_recording_hooks(module)
            is_placeholder = call["input_ids"].cpu() == self.placeholder_id(modality)
            if (is_placeholder & ~documents.real).any():
                raise ValueError(f"Some {modality} tokens lie on padding. Set attention_mask to 1 on all of them.")
            slots = is_placeholder.flatten().nonzero().flatten()
            media[modality] = self.items(modality, call, slots, splits_frames)
        return media

    def items(self, modality: str, call: Mapping[str, Any], slots: Tensor, splits_frames: bool | None = None) -> Media:
        """Cuts the call's pixels of one modality into items. By default, the family table says if a frame is one."""
        if splits_frames is None:
            splits_frames = media_verdict(self._model, modality) == BY_FRAME
        pixels_name = PIXELS[modality]
        option_names = self._encoder_options(modality)
        return Media.read(
            pixels_name,
            {name: call[name] for name in (pixels_name, *option_names) if name in call},
            slots,
            values_per_patch=self._values_per_patch,
            splits_frames=splits_frames,
            pads_rows="pixel_attention_mask" in option_names,
        )

    def need_on_rank(self, all_media: Iterable[Media], layout: Layout) -> TowerMemory:
        """Estimates the memory that the tower needs on this rank for a batch's media."""
        group = layout.topology.sequence
        item_patches: list[int] = []
        tokens_sent = 0
        tokens_received = 0
        for media in all_media:
            own_patches = [media.patches[item] for item in media.items_of_rank(group.rank, group.size)]
            item_patches += own_patches
            tokens_sent += len(media.slots) * sum(own_patches) // sum(media.patches)
            tokens_received += int((layout.owners(media.slots) == group.rank).sum())
        return self.estimate_memory(sum(item_patches), max(item_patches, default=0), max(tokens_sent, tokens_received))

    def estimate_memory(self, patches: int, largest: int, tokens: int) -> TowerMemory:
        """Estimates the tower's memory on one rank from the shapes of its weights.

        The rank encodes `patches` patches, at most `largest` of them in one item, and sends or receives the features of
        `tokens` tokens. A layer is taken to save about twice the inputs and outputs of its GEMMs.
        """
        embedding = next(self._model.get_input_embeddings().parameters())
        itemsize = embedding.itemsize
        weights = parameters_of(self.modules)
        layer_weights = parameters_of(self.layers)
        trained_weights = [weight for weight in weights if weight.requires_grad]

        # These are bytes for each patch.
        scores = self._attention_score_bytes(largest)
        by_layer = [2 * itemsize * _gemm_widths(layer.parameters()) + scores for layer in self.layers]
        largest_layer = max(by_layer, default=0)
        layer_inputs = itemsize * sum(min(whole_shape(next(layer.parameters()))) for layer in self.layers)
        layer_weight_ids = {id(weight) for weight in layer_weights}
        outer_weights = [weight for weight in weights if id(weight) not in layer_weight_ids]
        outside_layers = 2 * itemsize * _gemm_widths(outer_weights) + 16 * self._values_per_patch
        # The layers save nothing if both they and the patch embedding before them are frozen.
        patch_embedding = parameters_of(self.stacks)[:1]
        layers_have_graph = any(weight.requires_grad for weight in (*layer_weights, *patch_embedding))
        saved = outside_layers + (sum(by_layer) if layers_have_graph else 0)

        depths = 1 + len(getattr(self._config, "deepstack_visual_indexes", None) or ())
        features = tokens * whole_shape(embedding)[-1] * itemsize * depths
        # Each trained weight has a gradient in its own dtype, and a sum in fp32.
        gradients = (itemsize + 4) * sum(math.prod(whole_shape(weight)) for weight in trained_weights)
        return TowerMemory(
            features=features,
            graph=patches * saved if trained_weights else 0,
            fixed=3 * features + gradients,
            per_patch=saved + largest_layer,
            per_patch_recomputing=2 * largest_layer + layer_inputs + outside_layers,
            largest=largest,
        )

    def _attention_score_bytes(self, item_patches: int) -> int:
        """Returns what a layer's attention scores take for each patch of an item. Only eager attention holds them."""
        if self._config is None or attention_name(self._config) != "eager":
            return 0
        heads = getattr(self._config, "num_attention_heads", None) or getattr(self._config, "num_heads", 16)
        return 12 * heads * item_patches

    @property
    def _values_per_patch(self) -> int:
        side = getattr(self._config, "patch_size", 14)
        return 3 * (side**2 if isinstance(side, int) else math.prod(side))

    def _encoder_options(self, modality: str) -> list[str]:
        """Returns the names of the encoder's parameters after the first, which takes the pixels."""
        encoder = self.encoder(modality)
        return arguments_of(encoder)[1:] if encoder else []

    def _puts_videos_at_image_tokens(self) -> bool:
        """Tells whether the model does so although it has a video token, as GLM-4V does."""
        get_placeholder_mask = getattr(self.owner, "get_placeholder_mask", None)
        if get_placeholder_mask is None or "video_features" not in arguments_of(get_placeholder_mask):
            return False
        one_image_token = torch.tensor([[self.placeholder_id("image") or 0]])
        video_mask = get_placeholder_mask(one_image_token, torch.empty(1, 1, 1))[1]
        return bool(video_mask.any())

    def _check_modality(self, modality: str, allow_unverified: bool) -> None:
        verdict = media_verdict(self._model, modality)
        if verdict not in (EXACT, BY_FRAME) and not allow_unverified:
            raise ValueError(f"{type(self._model).__name__} is not known to train exactly on {modality}s: {verdict}.")
        takes_features = FEATURES in arguments_of(type(self.owner).forward)
        if not self.encoder(modality) or self.placeholder_id(modality) is None or not takes_features:
            raise ValueError(
                f"The model takes no {modality} features at placeholder tokens, so {PIXELS[modality]} is refused."
            )

    def _check_no_batch_norm_trains(self) -> None:
        if any("BatchNorm" in type(module).__name__ and module.training for module in self.submodules):
            raise ValueError("The tower's batch norms would see only some of the images. Put it in eval() mode.")


def _gemm_widths(weights: Iterable[Tensor]) -> int:
    """Returns the sum of the input and output widths of the matrices among these weights."""
    shapes = [whole_shape(weight) for weight in weights]
    return sum(sum(shape) for shape in shapes if len(shape) == 2)
