"""Times attention alone, in one process: each back end on each kind of block, and the balance of a ring."""

import time

import torch
from common import CUDA, print_header, print_row

from deepspeed_alst.attention.call import AttentionCall, MaskSpec
from deepspeed_alst.attention.ring import Ring
from deepspeed_alst.attention.sequence import ShardedSequence
from deepspeed_alst.attention.sharded import attend_shard
from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.kernels.base import Problem, SoftmaxOptions, empty_token_major
from deepspeed_alst.kernels.table import KernelChoice
from deepspeed_alst.parallel.groups import Group, Topology

LIKE = torch.empty(0, device="cuda" if CUDA else "cpu", dtype=torch.bfloat16 if CUDA else torch.float32)
LENGTH = 1 << 17 if CUDA else 8192
WIDTH = 128 if CUDA else 32
# One of eight ranks of Llama-8B has these heads.
QUERY_HEADS = 4
KV_HEADS = 1
CUDA_BACKENDS = ["cudnn", "torch_flash", "flash_attention_2", "flash_attention_3", "flash_attention_4"]
BACKENDS = ["auto", *CUDA_BACKENDS] if CUDA else ["auto"]
SOFTMAX = SoftmaxOptions(WIDTH**-0.5)
# Each case has the length of its documents, and its window.
CASES = {
    "one document": (LENGTH, None),
    "16 documents": (LENGTH // 16, None),
    "128 documents": (LENGTH // 128, None),
    "a window of 1/16": (LENGTH, LENGTH // 16),
}


def random_qkv(length):
    return [empty_token_major(LIKE, heads, length, WIDTH).normal_() for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS)]


def timed(function, *args):
    began = time.perf_counter()
    function(*args)
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - began


def flops_of(document, window):
    """Counts the FLOPs on visible pairs only. Forward has two GEMMs, and backward counts as five."""
    pairs_in_a_document = sum(min(position, window or position) for position in range(1, document + 1))
    pairs = pairs_in_a_document * LENGTH // document
    return 2 * (2 + 5) * pairs * QUERY_HEADS * WIDTH


def attention(args):
    """Returns the fastest time of forward and backward for each case on each back end."""
    qkv = [part.requires_grad_() for part in random_qkv(LENGTH)]

    def attend(sequence, window):
        out = attend_shard(sequence, AttentionCall(*qkv, None, SOFTMAX, MaskSpec(window)))
        torch.autograd.grad(out, qkv, qkv[0].detach())

    torch.set_num_threads(1)
    print_header(f"Attention on {LENGTH:,} tokens", "Back end", "Seconds", "Share", "GFLOP/s")
    times = {}
    for backend in BACKENDS:
        choice = KernelChoice(backend)
        try:
            for name, (document, window) in CASES.items():
                sequence = ShardedSequence(Topology(), Segments.of_documents(range(0, LENGTH + 1, document)), choice)
                fastest = min(timed(attend, sequence, window) for _ in range(args.rounds + 1))
                times[f"{name}, {backend}"] = fastest
                share = fastest / times[f"one document, {backend}"]
                rate = flops_of(document, window) / fastest / 1e9
                print_row(name, backend, f"{fastest:.4f}", f"{share:.3f}", f"{rate:,.0f}")
        except ValueError as error:  # The back end cannot run here.
            print_row("", backend, error, "", "")
    return times


def balance(args):
    """Times each ring rank's share of the attention over one document. The ranks run in turn, without the exchange."""
    ring_size = 4
    shard_length = LENGTH // 2
    q, k, v = random_qkv(shard_length)
    choice = KernelChoice()
    kernels = choice(Problem(choice.capability(q.device), q.dtype, WIDTH, WIDTH), len(q), q.device)
    out = torch.empty_like(q)
    lse = torch.empty(q.shape[:2], device=q.device)

    def attend(steps):
        ring = Ring(Group(), steps, kernels, SOFTMAX)
        ring.forward(q, k, v, None, out, lse)
        ring.backward(out, lse, q.clone(), k, v, lse, [torch.zeros_like(k), torch.zeros_like(v)])

    torch.set_num_threads(1)
    times = [[] for _ in range(ring_size)]
    for _ in range(args.rounds):
        for rank in range(ring_size):
            group = Group(ranks=tuple(range(ring_size)), rank=rank)
            sequence = ShardedSequence(
                Topology(sequence=group, ring=group), Segments.of_documents([0, ring_size * shard_length]), choice
            )
            times[rank].append(timed(attend, sequence.plan(MaskSpec(), kernels)))
    fastest = [min(rank_times) for rank_times in times]
    print(f"\nAttention time of a ring's slowest rank over its fastest: {max(fastest) / min(fastest):.3f}.")
    return times
