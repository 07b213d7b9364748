"""DeepSpeed's attention wrapper, for batches that arrive already sharded."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface, AutoConfig, PreTrainedConfig, modeling_flash_attention_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.attention.sharded import MaskSpec, ShardedSequence, attend_shard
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
from deepspeed_alst.upstream.transformers import attention_name

_ARCHITECTURE = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


@dataclass
class _Mask:
    """Stands in for one pass's mask. The real one is built only if attention runs unsharded."""

    spec: MaskSpec | None = None
    options: dict[str, Any] | None = None  # of transformers' mask interface
    build: Callable[[], Any] = lambda: None
    rows: list[ShardedSequence] = field(default_factory=list)  # found by the first layer


class UlyssesSPAttentionHF(nn.Module):
    """Ulysses attention with DeepSpeed's arguments. Sizes are read off the tensors, so they may change at any step."""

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
        self.attn, self.process_group, self.disable_in_eval = attn, process_group, disable_in_eval
        self.num_hidden_layers, self.batch_size = num_hidden_layers, batch_size
        self.attn_head_count, self.attn_head_size, self.global_kv_head_count = (
            attn_head_count,
            attn_head_size,
            kv_head_count,
        )
        self.seq_length_is_variable = seq_length_is_variable
        self.local_seq_length, self.global_seq_length = local_seq_length, global_seq_length
        self.skip_all_but_last_attention_debug_mode, self.rotating_layer_counter = False, 0
        self.core_attn_implementation: str | None = None
        self._group, self._kernels = Group.of(process_group), KernelChoice()
        self.world_size, self.sp_rank = self._group.size, self._group.rank
        HeadSplit(attn_head_count, kv_head_count, self.world_size)  # refuses more ranks than heads
        # The rest describes an even split, for code that reads it.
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
        """`[batch, heads, shard, dim]` each, to `[batch, shard, heads * dim]`. `args` are those of `attn`."""
        mask = attention_mask if isinstance(attention_mask, _Mask) else None
        if self.disable_in_eval and not module.training:
            return self.attn(module, query, key, value, mask.build() if mask else attention_mask, *args, **kwargs)
        if mask is None and attention_mask is not None:
            raise ValueError("A 4-D attention_mask cannot be sharded. Mark documents with position_ids instead.")
        if args:
            kwargs |= dict(zip(list(inspect.signature(self.attn).parameters)[5:], args, strict=False))
        if self.seq_length_is_variable:
            self.local_seq_length, self.global_seq_length = query.shape[2], query.shape[2] * self.world_size
        mask = mask or _Mask(MaskSpec(window=kwargs.get("sliding_window")))
        mask.rows = mask.rows or self._find_documents(query, kwargs.get("position_ids"), mask)
        skip = False
        if self.skip_all_but_last_attention_debug_mode:
            self.rotating_layer_counter = (
                getattr(module, "layer_idx", self.rotating_layer_counter) + 1
            ) % self.num_hidden_layers
            skip = self.rotating_layer_counter != 0
        spec = MaskSpec(window=1) if skip else mask.spec
        outs = [
            attend_shard(row, read_attention_call(module, q, k, v, spec, **kwargs))
            for row, q, k, v in zip(mask.rows, query.split(1), key.split(1), value.split(1), strict=True)
        ]
        return torch.stack([out.transpose(0, 1) for out in outs]).flatten(2), None

    def _find_documents(self, query: Tensor, positions: Tensor | None, mask: _Mask) -> list[ShardedSequence]:
        group, (rows, _, length, _) = self._group, query.shape
        padding = mask.options["attention_mask"] if mask.options else None
        error = overlay_error(mask.spec, mask.options, positions) if mask.options else None
        shapes = gather_or_raise(group, error, [rows, length, positions is not None])
        if positions is None or any(shape != shapes[0] for shape in shapes):
            raise ValueError(
                "Every rank must pass a shard of the same shape, with position_ids from the whole sequence. "
                "Draw batches through UlyssesSPDataLoaderAdapter."
            )
        positions = positions.expand(rows, -1)
        marks = torch.stack([positions, torch.ones_like(positions) if padding is None else padding.long()])
        index = torch.arange(length) + group.rank * length
        positions, real = assemble(marks.permute(2, 1, 0), index, length * group.size, group).cpu().permute(2, 1, 0)
        if ((real.diff() == 1).sum(1) + real[:, 0] > 1).any():
            raise ValueError("attention_mask has zeros between ones. Pad on the left or right.")
        starts = (positions.diff() != 1) | (real.diff() != 0)
        edges = [[0, *(row.nonzero().flatten() + 1).tolist(), length * group.size] for row in starts]
        return [
            ShardedSequence(Topology(group, group), Segments.of_documents(boundaries), self._kernels)
            for boundaries in edges
        ]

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
        """Shard the attention of this model, or of models loaded from this name, and return the mpu."""
        if sequence_parallel_size == 1:
            return None
        name, given = core_attn_implementation, hasattr(model_name_or_path, "config")
        config = (
            model_name_or_path.config if given else AutoConfig.from_pretrained(model_name_or_path)
        ).get_text_config()
        attention = _core_attention(name, attention_name(config) if given else None)
        mask = ALL_MASK_ATTENTION_FUNCTIONS.get(name, ALL_MASK_ATTENTION_FUNCTIONS["flash_attention_2"])
        check_attention_only(config)
        start_distributed()
        mpu = Mpu(Settings(size=sequence_parallel_size, on_nonfinite="ignore"), {})
        heads, length = config.num_attention_heads, None if seq_length_is_variable else seq_length or max_length
        sharded = cls(
            attention,
            micro_batch_size,
            heads,
            getattr(config, "head_dim", None) or config.hidden_size // heads,
            getattr(config, "num_key_value_heads", heads),
            config.num_hidden_layers,
            mpu.get_sequence_parallel_group(),
            seq_length_is_variable,
            length and length // sequence_parallel_size,
            length,
            disable_in_eval,
        )
        sharded.core_attn_implementation, sharded._kernels = name, choose_kernels("auto", name)
        # A model that is yet to be made will have a copy of the config.
        is_built = isinstance(model_name_or_path, nn.Module) and attention_name(config) is not None

        def is_registered(other: PreTrainedConfig) -> bool:
            if is_built:
                return other is config
            return all(getattr(other, key, 0) == getattr(config, key, 0) for key in _ARCHITECTURE)

        def make_mask(**options: Any) -> Any:
            if not is_registered(options["config"]) or options["q_length"] != options["kv_length"]:
                return mask(**options)
            return _Mask(read_mask(**options), options, functools.partial(mask, **options))

        def attend(module: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not is_registered(module.config) or query.shape[2] != key.shape[2]:  # another model, or decoding
                return attention(module, query, key, *args, **kwargs)
            out, weights = sharded(module, query, key, *args, **kwargs)
            return out.reshape(*out.shape[:2], query.shape[1], -1), weights

        # The model may not exist yet, so this has to go through transformers' registries.
        ALL_ATTENTION_FUNCTIONS[name] = attend
        AttentionMaskInterface.register(name, make_mask)
        return mpu


def _core_attention(name: str, models_own: str | None) -> Callable[..., Any]:
    if models_own not in (None, name):
        raise ValueError(
            f"core_attn_implementation={name!r} does not match model config attn_implementation={models_own!r}. "
            "Give both the same value."
        )
    if name.removeprefix("paged|") == "eager":
        raise ValueError(
            f'{name} attn_implementation isn\'t currently supported, as it cannot be replaced. Use "sdpa".'
        )
    if "/" in name:  # Loading a kernel from the hub registers it.
        modeling_flash_attention_utils.lazy_import_flash_attention(name)
    if name not in ALL_ATTENTION_FUNCTIONS:
        raise ValueError(f"{name} is not a valid attn_implementation. Use one of {', '.join(ALL_ATTENTION_FUNCTIONS)}.")
    return ALL_ATTENTION_FUNCTIONS[name]
