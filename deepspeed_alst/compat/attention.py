"""Implements DeepSpeed's `UlyssesSPAttentionHF`: Ulysses attention for batches that arrive already sharded."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, modeling_flash_attention_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from deepspeed_alst.attention.call import MaskSpec
from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.attention.sequence import ShardedSequence
from deepspeed_alst.attention.sharded import attend_shard
from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.config import Settings
from deepspeed_alst.kernels.table import KernelChoice
from deepspeed_alst.models.intercept.attention import choose_kernels, read_attention_call
from deepspeed_alst.models.intercept.masks import overlay_error, read_mask
from deepspeed_alst.models.structure.families import check_attention_only
from deepspeed_alst.parallel.collectives import assemble, gather_or_raise
from deepspeed_alst.parallel.groups import Group, Topology
from deepspeed_alst.parallel.launch import start_distributed
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.upstream.attention_registry import replace_implementation
from deepspeed_alst.upstream.transformers import attention_name

# A model that is built after the registration is recognized by these keys of its config.
_ARCHITECTURE_KEYS = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_FIXED_ARGUMENTS = 5  # Every attention function starts with the module, query, key, value and mask.


@dataclass
class _Mask:
    """A `_Mask` stands in for one pass's attention mask. The real mask is built only if attention runs unsharded."""

    spec: MaskSpec | None = None
    options: dict[str, Any] | None = None  # the arguments that transformers passed to its mask function
    build: Callable[[], Any] = lambda: None  # returns the real mask
    rows: list[ShardedSequence] = field(default_factory=list)  # The first layer finds each row's documents.


class UlyssesSPAttentionHF(nn.Module):
    """Ulysses attention with DeepSpeed's arguments and attributes.

    Sizes are read from the tensors, so they may change at any step. `attn` runs only where attention is not sharded.
    """

    def __init__(
        self,
        attn: Callable[..., Any],
        batch_size: int,
        attn_head_count: int,
        attn_head_size: int,
        kv_head_count: int,
        num_hidden_layers: int,
        process_group: Any,
        seq_length_is_variable: bool = False,
        local_seq_length: int | None = None,
        global_seq_length: int | None = None,
        disable_in_eval: bool = False,
    ) -> None:
        super().__init__()
        self.attn = attn
        self.batch_size = batch_size
        self.attn_head_count = attn_head_count
        self.attn_head_size = attn_head_size
        self.global_kv_head_count = kv_head_count
        self.num_hidden_layers = num_hidden_layers
        self.process_group = process_group
        self.seq_length_is_variable = seq_length_is_variable
        self.local_seq_length = local_seq_length
        self.global_seq_length = global_seq_length
        self.disable_in_eval = disable_in_eval
        self.skip_all_but_last_attention_debug_mode = False
        self.rotating_layer_counter = 0
        self.core_attn_implementation: str | None = None
        self._group = Group.of(process_group)
        self._kernels = KernelChoice()
        self.world_size = self._group.size
        self.sp_rank = self._group.rank
        HeadSplit(attn_head_count, kv_head_count, self.world_size)  # This raises if there are more ranks than heads.
        # These attributes describe an even split of the heads. They exist only for users' code that reads them.
        self.local_q_head_count = attn_head_count // self.world_size
        self.local_kv_head_count = max(kv_head_count // self.world_size, 1)
        self.kv_replication_factor = self.world_size // kv_head_count

    @property
    def required_query_shape(self) -> torch.Size:
        return torch.Size([self.local_seq_length or 1, self.batch_size, self.attn_head_count, self.attn_head_size])

    @property
    def required_key_value_shape(self) -> torch.Size:
        return torch.Size([self.local_seq_length or 1, self.batch_size, self.global_kv_head_count, self.attn_head_size])

    @property
    def required_context_shape(self) -> torch.Size:
        return torch.Size([self.global_seq_length or 1, self.batch_size, self.local_q_head_count * self.attn_head_size])

    def forward(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Maps `[batch, heads, shard, dim]` queries, keys and values to `[batch, shard, heads * dim]`.

        `args` and `kwargs` are the further arguments of `attn`.
        """
        mask = attention_mask if isinstance(attention_mask, _Mask) else None
        if self.disable_in_eval and not module.training:
            real_mask = attention_mask if mask is None else mask.build()
            return self.attn(module, query, key, value, real_mask, *args, **kwargs)
        if mask is None and attention_mask is not None:
            raise ValueError("A 4-D attention_mask cannot be sharded. Mark documents with position_ids instead.")
        if args:
            names = list(inspect.signature(self.attn).parameters)[_FIXED_ARGUMENTS:]
            kwargs |= dict(zip(names, args, strict=False))
        if self.seq_length_is_variable:
            self.local_seq_length = query.shape[2]
            self.global_seq_length = query.shape[2] * self.world_size
        if mask is None:
            mask = _Mask(MaskSpec(window=kwargs.get("sliding_window")))
        if not mask.rows:
            mask.rows = self._find_documents(query, kwargs.get("position_ids"), mask)
        # With a window of one token, attention takes next to no time but allocates as usual.
        spec = MaskSpec(window=1) if self._skips_layer(module) else mask.spec
        outputs = [
            attend_shard(row, read_attention_call(module, q, k, v, spec, **kwargs))
            for row, q, k, v in zip(mask.rows, query.split(1), key.split(1), value.split(1), strict=True)
        ]
        return torch.stack([output.transpose(0, 1) for output in outputs]).flatten(2), None

    def _skips_layer(self, module: nn.Module) -> bool:
        """Tells whether the debug mode skips this layer's attention. In that mode it also counts the layer."""
        if not self.skip_all_but_last_attention_debug_mode:
            return False
        layer_index = getattr(module, "layer_idx", self.rotating_layer_counter)
        self.rotating_layer_counter = (layer_index + 1) % self.num_hidden_layers
        return self.rotating_layer_counter != 0

    def _find_documents(self, query: Tensor, positions: Tensor | None, mask: _Mask) -> list[ShardedSequence]:
        """Gathers the ranks' positions and padding, and returns each row's documents. All ranks must call it."""
        group = self._group
        rows, _, shard_length, _ = query.shape
        padding_mask = mask.options["attention_mask"] if mask.options else None
        error = overlay_error(mask.spec, mask.options, positions) if mask.options else None
        shapes = gather_or_raise(group, error, [rows, shard_length, positions is not None])
        if positions is None or any(shape != shapes[0] for shape in shapes):
            raise ValueError(
                "Every rank must pass a shard of the same shape, with position_ids from the whole sequence. "
                "Draw batches through UlyssesSPDataLoaderAdapter."
            )
        positions = positions.expand(rows, -1)
        is_real = torch.ones_like(positions) if padding_mask is None else padding_mask.long()
        positions, is_real = _gather_shards(torch.stack([positions, is_real]), group)
        runs_of_real_tokens = is_real[:, 0] + (is_real.diff() == 1).sum(1)
        if (runs_of_real_tokens > 1).any():
            raise ValueError("attention_mask has zeros between ones. Pad on the left or right.")
        # A document ends where the positions do not go on by one, and where padding starts or ends.
        ends_document = (positions.diff() != 1) | (is_real.diff() != 0)
        edges = [[0, *(row.nonzero().flatten() + 1).tolist(), shard_length * group.size] for row in ends_document]
        topology = Topology(sequence=group, ulysses=group)
        return [ShardedSequence(topology, Segments.of_documents(row_edges), self._kernels) for row_edges in edges]

    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str,
        sequence_parallel_size: int,
        micro_batch_size: int,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> Mpu | None:
        """Shards the attention of this model, or of models that are loaded from this name. Returns the mpu."""
        if sequence_parallel_size == 1:
            return None
        name = core_attn_implementation
        if hasattr(model_name_or_path, "config"):
            config = model_name_or_path.config.get_text_config()
            _check_same_implementation(name, config)
        else:
            config = AutoConfig.from_pretrained(model_name_or_path).get_text_config()
        core_attention = _core_attention(name)
        check_attention_only(config)
        start_distributed()
        mpu = Mpu(Settings(size=sequence_parallel_size, on_nonfinite="ignore"), {})
        heads = config.num_attention_heads
        length = None if seq_length_is_variable else seq_length or max_length
        sharded = cls(
            attn=core_attention,
            batch_size=micro_batch_size,
            attn_head_count=heads,
            attn_head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
            kv_head_count=getattr(config, "num_key_value_heads", heads),
            num_hidden_layers=config.num_hidden_layers,
            process_group=mpu.get_sequence_parallel_group(),
            seq_length_is_variable=seq_length_is_variable,
            local_seq_length=None if length is None else length // sequence_parallel_size,
            global_seq_length=length,
            disable_in_eval=disable_in_eval,
        )
        sharded.core_attn_implementation = name
        sharded._kernels = choose_kernels("auto", name)
        is_built = isinstance(model_name_or_path, nn.Module) and attention_name(config) is not None
        _register(name, sharded, core_attention, config, is_built)
        return mpu


def _gather_shards(shard: Tensor, group: Group) -> Tensor:
    """Joins the ranks' `[kinds, rows, shard]` tensors into `[kinds, rows, whole length]` on the CPU."""
    shard_length = shard.shape[2]
    index = torch.arange(shard_length) + group.rank * shard_length
    whole = assemble(shard.permute(2, 1, 0), index, shard_length * group.size, group)
    return whole.cpu().permute(2, 1, 0)


def _register(
    name: str, sharded: nn.Module, core_attention: Callable[..., Any], config: PreTrainedConfig, is_built: bool
) -> None:
    """Routes the attention of models with this `config` to `sharded`, and that of other models to `core_attention`.

    The model may not exist yet, so this replaces the entries for `name` in transformers' registries.
    """
    core_mask = ALL_MASK_ATTENTION_FUNCTIONS.get(name, ALL_MASK_ATTENTION_FUNCTIONS["flash_attention_2"])

    def is_registered(other: PreTrainedConfig) -> bool:
        if is_built:
            return other is config
        # A model that is yet to be built will have a copy of the config.
        return all(getattr(other, key, 0) == getattr(config, key, 0) for key in _ARCHITECTURE_KEYS)

    def make_mask(**options: Any) -> Any:
        # While decoding with a KV cache, there are more keys than queries.
        if not is_registered(options["config"]) or options["q_length"] != options["kv_length"]:
            return core_mask(**options)
        return _Mask(spec=read_mask(**options), options=options, build=functools.partial(core_mask, **options))

    def attend(module: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_registered(module.config) or query.shape[2] != key.shape[2]:
            return core_attention(module, query, key, *args, **kwargs)
        output, weights = sharded(module, query, key, *args, **kwargs)
        return output.reshape(*output.shape[:2], query.shape[1], -1), weights

    replace_implementation(name, attend, make_mask)


def _check_same_implementation(name: str, config: PreTrainedConfig) -> None:
    configured = attention_name(config)
    if configured not in (None, name):
        raise ValueError(
            f"core_attn_implementation={name!r} does not match model config attn_implementation={configured!r}. "
            "Give both the same value."
        )


def _core_attention(name: str) -> Callable[..., Any]:
    """Returns the attention function that transformers has registered as `name`."""
    if name.removeprefix("paged|") == "eager":
        raise ValueError(
            f'{name} attn_implementation isn\'t currently supported, as it cannot be replaced. Use "sdpa".'
        )
    if "/" in name:  # Loading a kernel from the hub registers it.
        modeling_flash_attention_utils.lazy_import_flash_attention(name)
    if name not in ALL_ATTENTION_FUNCTIONS:
        raise ValueError(f"{name} is not a valid attn_implementation. Use one of {', '.join(ALL_ATTENTION_FUNCTIONS)}.")
    return ALL_ATTENTION_FUNCTIONS[name]
