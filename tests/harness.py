"""Tiny models, batches, the one-process oracle, and a real engine to compare with it."""

import copy
import itertools
import math
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.nn.functional as F
from deepspeed.utils import safe_get_full_fp32_param
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

import deepspeed_alst
from deepspeed_alst.verifier.ranks import RankError
from deepspeed_alst.verifier.shrink import VOCABULARY, build, shrink
from deepspeed_alst.verifier.verify import TOLERANCE, relative_errors

ROOT = Path(__file__).parent.parent
LR = 0.25


def tiny(family="llama", layers=2, **overrides):
    """A config. `layers=None` keeps one layer of each kind."""
    sizes = {} if layers is None else {"num_hidden_layers": layers}
    values = shrink(AutoConfig.for_model(family, **sizes)).to_dict()
    values.pop("model_type")
    return AutoConfig.for_model(family, **{**values, **overrides})


def hybrid():
    """One layer of each kind: in deeper hybrids, fp32 rounding alone can move a two-step update past the tolerance."""
    return tiny("qwen3_next", layer_types=["linear_attention", "full_attention"])


def with_lora(model, dropout=0.0, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    options = {"target_modules": "all-linear", **options}
    return get_peft_model(model, LoraConfig(r=3, lora_dropout=dropout, init_lora_weights=False, **options))


def batch(rows=1, length=17, seed=0, documents=None, labelled=None):
    """`documents` are the lengths packed in each row; `labelled` the only columns with labels."""
    length = sum(documents) if documents else length
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    result = {"input_ids": ids, "labels": ids.clone()}
    if documents:
        result["position_ids"] = torch.cat([torch.arange(n) for n in documents]).repeat(rows, 1)
    if labelled is not None:
        result["labels"][:, [column for column in range(length) if column not in labelled]] = -100
    return result


def documents_of(rows):
    """Each document's ids and labels."""
    for row, ids in enumerate(rows["input_ids"]):
        real = rows.get("attention_mask", torch.ones_like(rows["input_ids"]))[row].bool()
        ids, labels = ids[real], rows["labels"][row][real]
        starts = (rows["position_ids"][row][real] == 0).nonzero().flatten().tolist() if "position_ids" in rows else [0]
        for first, last in itertools.pairwise([*starts, len(ids)]):
            yield ids[first:last], labels[first:last]


def oracle_loss(model, batches, reduction="token"):
    """The mean loss over these batches, each document run alone."""
    losses = []
    for ids, labels in itertools.chain.from_iterable(map(documents_of, batches)):
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        losses.append(F.cross_entropy(logits.float(), labels[1:], reduction="none")[labels[1:] != -100])
    if reduction == "sample":
        return torch.stack([part.mean() for part in losses if len(part)]).mean()
    return torch.cat(losses).sum() / max(sum(map(len, losses)), 1)


def weights(model):
    """The whole fp32 value of each trainable parameter."""
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    wholes = {name: safe_get_full_fp32_param(param) for name, param in params.items()}
    return {
        name: (params[name] if whole is None else whole).detach().float().cpu().clone()
        for name, whole in wholes.items()
    }


def since(start, model):
    return {name: value - start[name] for name, value in weights(model).items()}


def oracle(model, steps, loss=oracle_loss, clip=None):
    """Plain SGD. Returns the update, and each step's loss and gradient norm."""
    start, losses, norms = weights(model), [], []
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for step in steps:
        optimizer.zero_grad()
        value = loss(model, step)
        value.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf).item())
        optimizer.step()
        losses.append(value.item())
    return since(start, model), losses, norms


def ds_config(size=2, stage=0, accumulate=1, zero=None, top=None, **section):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            "reduce_bucket_size": 20_000,
            **(zero or {}),
        },
        "sequence_parallel": {"size": size, "tiled_mlp": 5, "tiled_loss": 4, **section},
        **(top or {}),
    }


def start_engine(model, config, optimizer=None):
    optimizer = optimizer or torch.optim.SGD([param for param in model.parameters() if param.requires_grad], LR)
    mpu = deepspeed_alst.prepare(model, config)
    return deepspeed.initialize(model=model, config=copy.deepcopy(config), mpu=mpu, optimizer=optimizer)[0]


def train(engine, batches):
    """Runs a user's loop, in which replicas take `batches` in turn. Returns each step's loss and gradient norm."""
    mpu, losses, norms, parts = engine.mpu, [], [], []
    mine = batches[mpu.get_data_parallel_rank() :: mpu.replicas]
    for each in deepspeed_alst.wrap_loader(mine, mpu, per_rank=False):
        loss = engine(**each).loss
        parts.append(loss.detach().float())
        engine.backward(loss)
        boundary = engine.is_gradient_accumulation_boundary()
        engine.step()
        if boundary:
            mean, parts = torch.stack(parts).mean(), []
            torch.distributed.all_reduce(mean)
            losses.append(mean.item() / mpu.world.size)
            norms.append(engine.get_global_grad_norm())
    return losses, norms


def assert_close(got, expected, tolerance=TOLERANCE):
    assert got.keys() == expected.keys()
    errors = relative_errors(got, expected)
    worst = max(errors, key=errors.get)
    assert errors[worst] <= tolerance, f"{worst} is off by {errors[worst]:.2g}"


def matches_oracle(batches, config=None, model=None, adapt=None, loss=oracle_loss, tolerance=TOLERANCE):
    """On a rank: train on `batches`, and assert that losses and every parameter's update are the oracle's."""
    config, plain = config or ds_config(), build(model or tiny())
    plain = adapt(plain) if adapt else plain
    mine, start = copy.deepcopy(plain), weights(plain)
    engine = start_engine(mine, config)
    losses, norms = train(engine, batches)
    per_step = engine.mpu.replicas * engine.mpu.accumulation_steps
    steps = [batches[first : first + per_step] for first in range(0, len(batches), per_step)]
    update, expected_losses, expected_norms = oracle(plain, steps, loss, config["gradient_clipping"])
    assert losses == pytest.approx(expected_losses, rel=tolerance)
    assert_close(since(start, mine), update, tolerance)
    if norms[0] is not None:
        assert [float(norm) for norm in norms] == pytest.approx(expected_norms, rel=tolerance)
    engine.destroy()


def fails_everywhere(pool, match, function, *args, **kwargs):
    """Every rank raises an error with `match` in it, and none hangs."""
    with pytest.raises(RankError) as failure:
        pool.run(function, *args, timeout=90, **kwargs)
    assert all(error and match in error for error in failure.value.errors), str(failure.value)


def pair(size=2, model=None, **section):
    """A plain model and a prepared copy."""
    plain = build(model or tiny())
    prepared = copy.deepcopy(plain)
    deepspeed_alst.prepare(prepared, ds_config(size, **section))
    return plain, prepared


def gradients(model, loss, summed=False):
    model.zero_grad()
    loss.backward()
    grads = {name: param.grad for name, param in model.named_parameters()}
    if summed:
        for grad in grads.values():
            torch.distributed.all_reduce(grad)
    return grads


def same_gradients(plain, prepared, loss_of):
    assert_close(gradients(prepared, loss_of(prepared), summed=True), gradients(plain, loss_of(plain)))


class Shapes(TorchDispatchMode):
    """Inside `with`, `made` gets the shape of each floating-point result, and `products` the sides of each product."""

    def __init__(self):
        super().__init__()
        self.made, self.products = set(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
            self.made.add(tuple(result.shape))
            if operator.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
                self.products.append((*args[-2].shape, args[-1].shape[1]))
        return result

    def rows(self, width):
        """How many vectors of this width the results had."""
        return {math.prod(shape[:-1]) for shape in self.made if shape[-1:] == (width,)}


def watch_logits(model):
    """A list that gets the number of tokens of each call of the head on a shard or a tile."""
    sizes = []
    model.get_output_embeddings().register_forward_hook(
        lambda _, args, out: sizes.append(len(out)) if out.dim() == 2 and out.shape[1] >= VOCABULARY else None
    )
    return sizes
