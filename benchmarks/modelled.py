"""`make model` estimates the step times of ours and of the peer for Llama-8B on 8 H100s.

Both run on the mock. One ledger counts their work, and the card's published rates turn the counts into seconds.
"""

import gc
import itertools
from collections import defaultdict

from common import LLAMA_8B, print_header, print_row
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from measure import Contender, make_batch
from real_models import real_config
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from deepspeed_alst.planner.costs.cards import CARDS, GIB
from deepspeed_alst.planner.measuring.ledger import Counts, Ledger
from mock_h100.card import card, join_job
from mock_h100.values import SMALL, Values

LAYERS = real_config("Llama-8B").num_hidden_layers
CARD = CARDS["H100"]
RANKS = 8
LENGTHS = (1 << 15, 1 << 17, 1 << 20)
# The 20 GiB are a rank's share of ZeRO-3's weights, gradients and optimizer states, and the reserve.
ACTIVATION_MEMORY = CARD.memory - 20 * GIB
OURS = {"kind": "ours", "section": {"activation_checkpointing": True, "keep_attention_output": True}}


class StepLedger(Ledger):
    """This ledger also counts the FLOPs of fused attention and the bytes of the all-to-all."""

    def run(self, operator, args, kwargs):
        name = operator.name()
        if "cudnn_attention" in name:
            self._count_attention(operator, args)
        elif "attention" in name:
            raise NotImplementedError(f"{name} would go uncounted.")
        if "alltoall" in name or "all_to_all" in name:
            self.counts.sent[RANKS] += args[0].nbytes * (1 - 1 / RANKS)
            self.counts.bytes_moved -= 2 * args[0].nbytes  # The base class counts the call as a read and a write.
        return super().run(operator, args, kwargs)

    def _count_attention(self, operator, args):
        named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
        _, heads, queries, dim = named["query"].shape
        keys = named["key"].shape[2]
        pairs = queries * (queries + 1) / 2 if named.get("is_causal") else queries * keys
        direction = "backward" if operator.name().endswith("backward") else "forward"
        gemms = 5 if direction == "backward" else 2
        self.counts.flops[f"cudnn {direction}"] += 2 * gemms * pairs * heads * dim


def ledger_of_step(case, layers, length, tiles):
    case = {**case, "shape": LLAMA_8B, "layers": layers, "one_rank_of": RANKS}
    # An earlier peer has left its groups behind, and has wrapped `sdpa`.
    parallel_state_sp._SEQUENCE_PARALLEL_GROUP = parallel_state_sp._SEQUENCE_DATA_PARALLEL_GROUP = None
    ALL_ATTENTION_FUNCTIONS["sdpa"] = sdpa_attention_forward
    gc.collect()
    contender = Contender(case)
    contender.tiles |= tiles
    contender.step(make_batch(case, 1024))  # A first step checks the model and tries the kernels.
    with StepLedger("cuda") as ledger:
        contender.step(make_batch(case, length))
    return ledger


def counted(case, length, tiles):
    """Returns the counts of the whole model's forward and backward pass, and the peak of a model with one layer.

    Models with one and two layers run, and their difference stands for each further layer.
    """
    one_layer = ledger_of_step(case, 1, length, tiles)
    two_layers = ledger_of_step(case, 2, length, tiles)
    further_layers = LAYERS - 1
    counts = Counts().add(one_layer.total(), 1 - further_layers).add(two_layers.total(), further_layers)
    return counts, one_layer.peak


def seconds(counts, backend):
    """Returns the time of the counted work, with attention at this back end's rates."""
    priced = Counts().add(counts)
    priced.flops = defaultdict(float, {name.replace("cudnn", backend): count for name, count in counts.flops.items()})
    return sum(CARD.seconds(priced, RANKS).values())


def best_peer(length, keep):
    """Returns the peer's counts at the fastest tile sizes that fit beside offloaded checkpoints."""
    fitting = []
    for mlp_tile, loss_tile in itertools.product((None, 16384), (4096, 16384)):
        counts, peak = counted({"kind": "peer", "keep": keep}, length, {"mlp": mlp_tile, "loss": loss_tile})
        if peak < ACTIVATION_MEMORY:
            fitting.append(counts)
    return min(fitting, key=lambda counts: seconds(counts, "cudnn"))


def main():
    join_job(RANKS)
    card().total_bytes = 400 * GIB  # Nothing then runs out of memory, and the ledger tells which tiles would fit.
    print_header("Tokens", "Kernel", "Peer, s", "Ours, s", "Speed", "Peer keeping attention, s", "Launches: peer, ours")
    for length in LENGTHS:
        with Values(SMALL):
            peer = best_peer(length, keep=False)
            ours, _ = counted(OURS, length, tiles={})
            keeping_peer = best_peer(length, keep=True)
        for backend in ("cudnn", "flash_attention_3"):
            print_row(
                f"{length:,}",
                backend,
                f"{seconds(peer, backend):.3g}",
                f"{seconds(ours, backend):.3g}",
                f"{seconds(peer, backend) / seconds(ours, backend):.2f}",
                f"{seconds(keeping_peer, backend):.3g}",
                f"{peer.launches:,.0f}, {ours.launches:,.0f}",
            )


if __name__ == "__main__":
    main()
