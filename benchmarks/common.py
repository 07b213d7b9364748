"""What the benchmarks share: the device, the shapes of models, and printing Markdown tables."""

import torch

CUDA = torch.cuda.is_available()
MIB = 2**20


def llama_shape(hidden, intermediate, heads, kv_heads, vocabulary):
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


LLAMA_8B = llama_shape(hidden=4096, intermediate=14336, heads=32, kv_heads=8, vocabulary=128256)


def card_capability():
    return torch.cuda.get_device_capability() if CUDA else None


def print_header(*columns):
    print()
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
