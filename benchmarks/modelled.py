"""`make model`: ours and the peer at Llama-8B's size on 8 H100s. Both run on the mock, and one ledger counts them."""

import gc
import itertools
from collections import defaultdict

from deepspeed.runtime.sequence_parallel import parallel_state_sp
from measure import Contender, make_batch
from real_models import real_config
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from deepspeed_alst.planner.cards import CARDS, GIB
from deepspeed_alst.planner.ledger import Counts, Ledger
from mock_h100.card import card, join_job
from mock_h100.values import SMALL, Values

CONFIG, CARD, SIZE, LENGTHS = real_config("Llama-8B"), CARDS["H100"], 8, (1 << 15, 1 << 17, 1 << 20)
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
ROOM = CARD.memory - 20 * GIB  # less ZeRO-3's share of weights, gradients and optimizer, and the reserve
OURS = {"kind": "ours", "section": {"activation_checkpointing": True, "keep_attention_output": True}}


class StepLedger(Ledger):
    """Also books fused attention and the all-to-all."""

    def run(self, operator, args, kwargs):
        name = operator.name()
        if "cudnn_attention" in name:
            given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
            (_, heads, rows, dim), columns = given["query"].shape, given["key"].shape[2]
            pairs = rows * (rows + 1) / 2 if given.get("is_causal") else rows * columns
            direction, products = ("backward", 5) if name.endswith("backward") else ("forward", 2)
            self.counts.flops[f"cudnn {direction}"] += 2 * products * pairs * heads * dim
        elif "attention" in name:
            raise NotImplementedError(f"{name} would go uncounted.")
        if "alltoall" in name or "all_to_all" in name:
            self.counts.sent[SIZE] += args[0].nbytes * (1 - 1 / SIZE)
            self.counts.bytes_moved -= 2 * args[0].nbytes
        return super().run(operator, args, kwargs)


def counted(case, length, tiles):
    """Returns the counts of a forward and backward pass, and the peak of one layer. Two layers stand for all."""
    ledgers = []
    for layers in (1, 2):
        shape = {name: getattr(CONFIG, name) for name in SIZES}
        whole = {**case, "shape": shape, "layers": layers, "one_rank_of": SIZE}
        parallel_state_sp._SEQUENCE_PARALLEL_GROUP = parallel_state_sp._SEQUENCE_DATA_PARALLEL_GROUP = None
        ALL_ATTENTION_FUNCTIONS["sdpa"] = sdpa_attention_forward  # The last peer has wrapped it.
        gc.collect()
        contender = Contender(whole)
        contender.tiles |= tiles
        contender.step(make_batch(whole, 1024))  # A first step checks the model and tries the kernels.
        with StepLedger("cuda") as ledger:
            contender.step(make_batch(whole, length))
        ledgers.append(ledger)
    one, two = (ledger.total() for ledger in ledgers)
    more = CONFIG.num_hidden_layers - 1
    return Counts().add(one, 1 - more).add(two, more), ledgers[0].peak


def seconds(counts, backend):
    """Attention's work is priced at this back end's rates."""
    priced = Counts().add(counts)
    priced.flops = defaultdict(float, {name.replace("cudnn", backend): count for name, count in counts.flops.items()})
    return sum(CARD.seconds(priced, SIZE).values())


def best_peer(length, keep):
    """Returns its counts at the fastest tile sizes that fit beside offloaded checkpoints."""
    tilings = ({"mlp": mlp, "loss": loss} for mlp, loss in itertools.product((None, 16384), (4096, 16384)))
    found = [counted({"kind": "peer", "keep": keep}, length, tiles) for tiles in tilings]
    return min((counts for counts, peak in found if peak < ROOM), key=lambda counts: seconds(counts, "cudnn"))


def main():
    join_job(SIZE)
    card().total_bytes = 400 * GIB  # The ledger tells which tiles fit.
    print("\n| Tokens | Kernel | Peer, s | Ours, s | Speed | Peer keeping attention, s | Launches: peer, ours |")
    print("|---|---|---|---|---|---|---|")
    for length in LENGTHS:
        with Values(SMALL):
            steps = best_peer(length, False), counted(OURS, length, {})[0], best_peer(length, True)
        for backend in ("cudnn", "flash_attention_3"):
            peer, ours, keeping = (seconds(counts, backend) for counts in steps)
            cells = f"{length:,}", backend, f"{peer:.3g}", f"{ours:.3g}", f"{peer / ours:.2f}", f"{keeping:.3g}"
            print(f"| {' | '.join(cells)} | {steps[0].launches:,.0f}, {steps[1].launches:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
