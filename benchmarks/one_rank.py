"""Lets one process stand for one rank of a larger job. It does that rank's compute, and no communication."""

import deepspeed
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from deepspeed_alst.upstream.deepspeed import skip_inference_op


def join_fake_world(size):
    skip_inference_op()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    deepspeed.init_distributed("fake", verbose=False)


def exchange_with_itself():
    """Makes every all-to-all return what it sends, so that values stay finite and look like real ones."""

    def all_to_all_single(output, input, **options):
        output.copy_(input)
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def all_gather(tensor_list, tensor, **options):
        for rank, part in enumerate(tensor_list):  # The peer gathers its positions, which must stay one document's.
            part.copy_(tensor + rank * tensor.shape[1] if tensor.dim() == 2 else tensor)

    backend = deepspeed.comm.comm.cdb
    backend.all_to_all_single = all_to_all_single
    backend.all_gather = all_gather


def drop_finished_gradients(model):
    """Frees each weight's gradient as soon as it is complete, as ZeRO does after reducing it."""

    def drop(param):
        if getattr(param, "ds_grad_is_ready", True):
            param.grad = None

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(drop)
