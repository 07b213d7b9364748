"""Finding the parts of a transformers model by their structure, not their family."""

import itertools
import re
from dataclasses import dataclass
from enum import Enum

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "shared_mlp", "mlp_block")
_MIXER_CLASS = re.compile(
    "Mamba(?!.*Norm)|DeltaNet|LightningAttention|ShortConv|Recurrent(Block|Mixer)|LSTMLayer|Rwkv(SelfAtt|FeedF)"
)


class HeadKind(Enum):
    """By the end of the class's name, where that tells."""

    LANGUAGE = "ForCausalLM"
    POOLED = "ForSequenceClassification"
    TOKEN = "ForTokenClassification"
    NONE = "Model"


@dataclass(frozen=True)
class Parts:
    decoder: nn.Module  # holds the layers
    layers: list[nn.Module]
    head: nn.Module  # without weights in a bare decoder
    head_kind: HeadKind
    configs: list[PreTrainedConfig]

    @property
    def norms(self) -> list[nn.Module]:
        """Norms outside the layers."""
        return [child for child in self.decoder.children() if type(child).__name__.endswith("Norm")]

    @property
    def rotaries(self) -> list[nn.Module]:
        return [part for part in self.decoder.modules() if type(part).__name__.endswith("RotaryEmbedding")]


def language_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model in `model`, which PEFT or DeepSpeed may have wrapped."""
    found = (
        [part for part in model.modules() if isinstance(part, PreTrainedModel)] if isinstance(model, nn.Module) else []
    )
    if not found:
        raise ValueError(f"{type(model).__name__} is not a transformers model. Pass a causal language model.")
    # A user's wrapper may derive from PreTrainedModel too.
    return next((part for part in found[:-1] if not _is_wrapper(part)), found[-1])


def is_from_transformers(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")


def backbone_of(model: PreTrainedModel) -> nn.Module:
    """The child that holds the token embedding."""
    embedding = model.get_input_embeddings()
    return next(child for child in model.children() if any(part is embedding for part in child.modules()))


def find_parts(model: PreTrainedModel) -> Parts:
    name, (head, kind) = type(model).__name__, _find_head(model)
    if isinstance(head, nn.ModuleList):
        raise ValueError(f"{name} has a head for each of several streams of tokens. Only one stream can be sharded.")
    embedding = model.get_input_embeddings()
    # The text decoder is the innermost module with both the token embedding and a stack of layers, or a child with one.
    owners = [part for part in model.modules() if any(sub is embedding for sub in part.modules())][::-1]
    for is_nested, owner in itertools.product((False, True), owners):
        near = (part for child in owner.children() for part in child.children()) if is_nested else owner.children()
        if stacks := [part for part in near if isinstance(part, nn.ModuleList) and _is_stack(part)]:
            configs = {id(part.config): part.config for part in model.modules() if _has_config(part)}
            return Parts(owner, [layer for stack in stacks for layer in stack], head, kind, list(configs.values()))
    raise ValueError(f"{name} has no stack of decoder layers beside its token embedding.")


def mlps_of(layer: nn.Module) -> list[nn.Module]:
    return [child for name, child in layer.named_children() if name in _MLP_NAMES]


def mixers_of(layer: nn.Module) -> list[nn.Module]:
    """The mixers: children that pass state along the sequence by recurrence or convolution."""
    return [
        child
        for child in layer.children()
        if _MIXER_CLASS.search(type(child).__name__) or any(isinstance(part, nn.Conv1d) for part in child.modules())
    ]


def indexes_tokens(layer: nn.Module) -> list[nn.Module]:
    """Attention modules that scale queries by a token's index in their input (Llama 4's temperature tuning)."""
    return [part for part in layer.children() if getattr(part, "attn_temperature_tuning", 0) and not part.use_rope]


def _is_wrapper(model: PreTrainedModel) -> bool:
    holds_another = any(isinstance(part, PreTrainedModel) for part in itertools.islice(model.modules(), 1, None))
    return holds_another and not is_from_transformers(type(model)) and model.get_output_embeddings() is None


def _find_head(model: PreTrainedModel) -> tuple[nn.Module, HeadKind]:
    if (head := model.get_output_embeddings()) is not None:
        return head, HeadKind.LANGUAGE
    name = type(model).__name__
    for kind in (kind for kind in (HeadKind.POOLED, HeadKind.TOKEN) if name.endswith(kind.value)):
        backbone = backbone_of(model)
        heads = [child for child in model.children() if child is not backbone and list(child.parameters())]
        # Encoders' classifiers, which have other names, pool the first token.
        if len(heads) == 1 and (kind is HeadKind.TOKEN or hasattr(model, "score")):
            return heads[0], kind
    if name.endswith(HeadKind.NONE.value) and model.base_model is model:
        return nn.Identity(), HeadKind.NONE
    raise ValueError(
        f"The head of {name} cannot be sharded. Use a language model, a classifier with one linear head that reads "
        "each token or the last, or your own module around AutoModel."
    )


def _is_stack(modules: nn.ModuleList) -> bool:
    return len(modules) > 0 and all(
        isinstance(part, GradientCheckpointingLayer) or type(part).__name__.endswith(("Layer", "Block"))
        for part in modules
    )


def _has_config(module: nn.Module) -> bool:
    return isinstance(vars(module).get("config"), PreTrainedConfig)
