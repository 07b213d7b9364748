"""The flags of the training command."""

import argparse
from collections.abc import Callable


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "deepspeed --module deepspeed_alst.train", description="Fine-tune a causal language model on long sequences."
    )
    add = parser.add_argument
    add("--deepspeed_config", "--deepspeed-config", required=True, help="DeepSpeed config, with sequence_parallel")
    add("--model", required=True, help="hub name or folder")
    add("--data", required=True, nargs="+", help="text, JSON Lines or Parquet files, or folders of them")
    add("--max-length", required=True, type=_at_least(2), help="tokens in a packed row")
    add("--output-dir", required=True, help="for metrics.jsonl, checkpoints and final; shared by all nodes")
    add("--steps", type=_at_least(1), help="optimizer steps (default: one pass over the data)")
    add("--seed", type=_at_least(0), default=0, help="for the order of rows, dropout and new weights (default: 0)")
    add("--eval-data", nargs="+", help="like --data; its loss is computed after the last step")
    add("--eval-every", type=_at_least(1), help="also evaluate every so many steps")
    add("--save-every", type=_at_least(1), help="save a checkpoint every so many steps, and after the last")
    add("--keep-checkpoints", type=_at_least(1), default=2, help="how many to keep (default: 2)")
    add("--resume", action="store_true", help="go on from the newest checkpoint in --output-dir")
    add("--lora-rank", type=_at_least(1), help="train LoRA adapters of this rank instead of all weights")
    add("--lora-alpha", type=float, help="(default: twice the rank)")
    add("--lora-targets", nargs="+", help="module names (default: all linear layers)")
    add("--attn-implementation", help="as in transformers, such as flash_attention_2")
    add("--local_rank", type=int, help=argparse.SUPPRESS)
    add("--deepspeed", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.eval_every and not args.eval_data:
        parser.error("--eval-every needs --eval-data")
    if (args.lora_alpha or args.lora_targets) and not args.lora_rank:
        parser.error("--lora-alpha and --lora-targets need --lora-rank")
    return args


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return number
