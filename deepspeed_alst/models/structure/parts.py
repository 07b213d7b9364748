"""Finds the parts of a transformers model by their structure, and not by the name of its family."""

import inspect
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "shared_mlp", "mlp_block")
_MIXER_CLASS = re.compile(
    "Mamba(?!.*Norm)|DeltaNet|LightningAttention|ShortConv|Recurrent(Block|Mixer)|LSTMLayer|Rwkv(SelfAtt|FeedF)"
)


class HeadKind(Enum):
    """A `HeadKind` says what a model makes of its last hidden states. Its value is how such classes' names end."""

    LANGUAGE = "ForCausalLM"
    POOLED = "ForSequenceClassification"
    TOKEN = "ForTokenClassification"
    NONE = "Model"


@dataclass(frozen=True)
class Parts:
    """`Parts` are the modules of a model that a sharded pass takes over.

    Attributes:
        decoder: The module that holds the token embedding and the layers.
        layers: The decoder layers, in order.
        head: The module that turns hidden states into logits or scores. A bare decoder has an `nn.Identity` here.
        head_kind: What the head computes.
        configs: Each distinct config object that a module of the model holds.
    """

    decoder: nn.Module
    layers: list[nn.Module]
    head: nn.Module
    head_kind: HeadKind
    configs: list[PreTrainedConfig]

    @property
    def norms(self) -> list[nn.Module]:
        """Returns the decoder's norms that lie outside its layers."""
        return [child for child in self.decoder.children() if type(child).__name__.endswith("Norm")]

    @property
    def rotaries(self) -> list[nn.Module]:
        """Returns the decoder's rotary embeddings."""
        return [module for module in self.decoder.modules() if type(module).__name__.endswith("RotaryEmbedding")]


def language_model(model: nn.Module) -> PreTrainedModel:
    """Returns the transformers model inside `model`, which PEFT, DeepSpeed or a user may have wrapped around it."""
    candidates = []
    if isinstance(model, nn.Module):
        candidates = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not candidates:
        raise ValueError(f"{type(model).__name__} is not a transformers model. Pass a causal language model.")
    for candidate in candidates[:-1]:
        if not _is_users_wrapper(candidate):
            return candidate
    return candidates[-1]


def find_parts(model: PreTrainedModel) -> Parts:
    """Returns the model's parts. Raises `ValueError` if it has no decoder or head that can be sharded."""
    head, head_kind = _find_head(model)
    if isinstance(head, nn.ModuleList):
        raise ValueError(
            f"{type(model).__name__} has a head for each of several streams of tokens. Only one stream can be sharded."
        )
    decoder, layers = _find_decoder(model)
    configs_by_id = {id(module.config): module.config for module in model.modules() if _has_config(module)}
    return Parts(decoder=decoder, layers=layers, head=head, head_kind=head_kind, configs=list(configs_by_id.values()))


def backbone_of(model: PreTrainedModel) -> nn.Module:
    """Returns the child of the model that holds its token embedding."""
    embedding = model.get_input_embeddings()
    return next(child for child in model.children() if contains(child, embedding))


def padding_id_of(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


def mlps_of(layer: nn.Module) -> list[nn.Module]:
    """Returns the layer's MLPs and mixtures of experts."""
    return [child for name, child in layer.named_children() if name in _MLP_NAMES]


def mixers_of(layer: nn.Module) -> list[nn.Module]:
    """Returns the layer's mixers: the children that pass a state along the sequence by recurrence or convolution."""
    return [child for child in layer.children() if _is_mixer(child)]


def sparse_attention_of(layer: nn.Module) -> list[nn.Module]:
    """Returns the layer's attention modules that have an indexer or a compressor, or take an earlier one's picks."""
    return [child for child in layer.children() if _is_sparse_attention(child)]


def indexers_of(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that pick keys for sparse attention. Picking has no gradient, so they cannot be trained."""
    return [module for name, module in model.named_modules() if name.rpartition(".")[2] == "indexer"]


def is_unquantized(weight: Tensor) -> bool:
    """Tells whether a weight is an ordinary floating-point parameter, and not a quantized one."""
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1


def indexes_tokens(layer: nn.Module) -> list[nn.Module]:
    """Returns the layer's attention modules that scale queries by a token's index, as Llama 4's temperature does."""
    return [child for child in layer.children() if getattr(child, "attn_temperature_tuning", 0) and not child.use_rope]


def contains(module: nn.Module, target: nn.Module) -> bool:
    """Tells whether `target` is `module` or lies anywhere inside it."""
    return any(submodule is target for submodule in module.modules())


def is_from_transformers(model_class: type) -> bool:
    """Tells whether the class is one of transformers' own models, and not remote code or a user's subclass."""
    return model_class.__module__.startswith("transformers.models.")


def is_from_packages(function: Any, packages: Sequence[str]) -> bool:
    """Tells whether a function, or the one inside a `functools.partial`, was defined in one of these packages."""
    module_name = getattr(getattr(function, "func", function), "__module__", None) or ""
    return any(module_name.startswith(f"{package}.") for package in packages)


def _is_users_wrapper(model: PreTrainedModel) -> bool:
    """Tells whether this is a user's module around a model, which may derive from `PreTrainedModel` too."""
    holds_another = any(isinstance(module, PreTrainedModel) and module is not model for module in model.modules())
    return holds_another and not is_from_transformers(type(model)) and model.get_output_embeddings() is None


def _find_head(model: PreTrainedModel) -> tuple[nn.Module, HeadKind]:
    language_head = model.get_output_embeddings()
    if language_head is not None:
        return language_head, HeadKind.LANGUAGE
    name = type(model).__name__
    for kind in (HeadKind.POOLED, HeadKind.TOKEN):
        if name.endswith(kind.value):
            backbone = backbone_of(model)
            heads = [child for child in model.children() if child is not backbone and list(child.parameters())]
            # A pooled head that is not called `score` is an encoder's, which pools the first token and not the last.
            if len(heads) == 1 and (kind is HeadKind.TOKEN or hasattr(model, "score")):
                return heads[0], kind
    if name.endswith(HeadKind.NONE.value) and model.base_model is model:
        return nn.Identity(), HeadKind.NONE
    raise ValueError(
        f"The head of {name} cannot be sharded. Use a language model, a classifier with one linear head that reads "
        "each token or the last, or your own module around AutoModel."
    )


def _find_decoder(model: PreTrainedModel) -> tuple[nn.Module, list[nn.Module]]:
    """Returns the text decoder and its layers.

    The decoder is the innermost module that holds the token embedding and has a stack of layers as a child. If there is
    no such module, the stack may be a grandchild.
    """
    embedding = model.get_input_embeddings()
    innermost_first = [module for module in model.modules() if contains(module, embedding)][::-1]
    for candidate in innermost_first:
        if layers := _stacked_layers(candidate.children()):
            return candidate, layers
    for candidate in innermost_first:
        grandchildren = [grandchild for child in candidate.children() for grandchild in child.children()]
        if layers := _stacked_layers(grandchildren):
            return candidate, layers
    raise ValueError(f"{type(model).__name__} has no stack of decoder layers beside its token embedding.")


def _stacked_layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the entries of each of `modules` that is a list of nothing but layers."""
    layers: list[nn.Module] = []
    for module in modules:
        if isinstance(module, nn.ModuleList) and all(map(_is_layer, module)):
            layers.extend(module)
    return layers


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer) or type(module).__name__.endswith(("Layer", "Block"))


def _is_mixer(module: nn.Module) -> bool:
    if _MIXER_CLASS.search(type(module).__name__):
        return True
    return any(isinstance(submodule, nn.Conv1d) for submodule in module.modules())


def _is_sparse_attention(module: nn.Module) -> bool:
    if any(isinstance(getattr(module, name, None), nn.Module) for name in ("indexer", "compressor")):
        return True
    return hasattr(module, "indexer") and "prev_topk_indices" in inspect.signature(module.forward).parameters


def _has_config(module: nn.Module) -> bool:
    return isinstance(vars(module).get("config"), PreTrainedConfig)
