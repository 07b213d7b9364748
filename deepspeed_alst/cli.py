"""`deepspeed-alst data`, `export`, `plan` and `verify`."""

import argparse
import contextlib
import functools
import json
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from deepspeed_alst import __version__
from deepspeed_alst.flags import (
    add_data_flags,
    add_lora_flags,
    add_override_flag,
    at_least,
    check_lora_flags,
    require_flags,
    settle_data_flags,
    size_in_bytes,
    token_count,
)
from deepspeed_alst.recipe import with_recipe
from deepspeed_alst.train.arguments import make_parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = _parser(argv).parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nStopped by Ctrl-C.", file=sys.stderr)
        return 130


def _parser(argv: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("deepspeed-alst")
    parser.add_argument("--version", action="version", version=f"deepspeed_alst {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    data = commands.add_parser("data", help="show what a run would train on; needs no GPU and no weights")
    add_data_flags(data)
    data.add_argument("--max-length", type=token_count, help="tokens in a packed row, such as 4096 or 256K")
    data.add_argument("--rows", type=at_least(0), default=3, help="how many to show (default: 3)")
    data.add_argument("--whole", action="store_true", help="show those rows without cuts")
    data.add_argument("--output-dir", help="keep the tokens there, for the run with this --output-dir")
    data.set_defaults(run=lambda args: _data(data, argv[1:]))
    export = commands.add_parser("export", help="make a loadable model from a checkpoint; needs no GPU")
    export.add_argument("checkpoint", type=Path, help="a checkpoints/step-N folder, or a run's folder for its newest")
    export.add_argument("folder", type=Path, help="a new folder for the model")
    export.add_argument("--model", help="the model that the run began from (default: as the checkpoint records)")
    export.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python files")
    export.set_defaults(run=_export)
    plan = commands.add_parser(
        "plan", help="find the config to run, what fits and how long a step takes; needs no GPU and no weights"
    )
    plan.add_argument("--model", required=True, help="hub name, folder or config.json")
    plan.add_argument("--config", help="DeepSpeed config (default: print the fastest one that fits)")
    plan.add_argument("--gpus", type=at_least(1), help="in all (default without --config: the fewest that would do)")
    plan.add_argument("--gpu", help="A100, H100, H200 or B200, for its memory and its rates")
    plan.add_argument("--gpu-memory", type=_size, help="such as 80GB (default: that of --gpu)")
    plan.add_argument(
        "--length",
        type=token_count,
        help="tokens in a row, such as 128K or 1M (default: the most that fit --config, or else the model's positions)",
    )
    add_override_flag(plan)
    plan.add_argument("--image-patches", type=at_least(1), help="plan for rows full of images of so many patches")
    add_lora_flags(plan)
    plan.add_argument("--gpus-per-node", type=at_least(1), default=8, help="(default: 8)")
    plan.add_argument("--host-memory", type=_size, default=math.inf, help="of a node (default: no limit)")
    plan.add_argument("--disk", type=_size, default=math.inf, help="of a node (default: no limit)")
    plan.add_argument("--json", action="store_true", help="print JSON")
    plan.set_defaults(run=functools.partial(_plan, plan))
    verify = commands.add_parser("verify", help="check on CPU that a shrunken copy of a model trains exactly")
    verify.add_argument("model", help="hub name, folder or config.json")
    verify.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python files")
    verify.set_defaults(run=_verify)
    return parser


def _data(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    args = with_recipe(parser, argv, ignored=vars(make_parser().parse_args([])))
    require_flags(parser, args, "--model", "--data", "--max-length")
    settle_data_flags(parser, args)
    from deepspeed_alst.corpus.encode import Encoder
    from deepspeed_alst.corpus.mixture import corpora
    from deepspeed_alst.corpus.preview import preview_all

    encoder = Encoder.from_flags(args)
    with tempfile.TemporaryDirectory() as scratch:
        training, evaluation = corpora(args, encoder, Path(args.output_dir or scratch))
        print(preview_all(training, evaluation, encoder.tokenizer, args.max_length, args.rows, args.whole))
    return 0


def _export(args: argparse.Namespace) -> int:
    from deepspeed_alst.train.export_checkpoint import export_checkpoint

    step = export_checkpoint(args.checkpoint, args.folder, args.model, args.trust_remote_code)
    print(f"Saved step {step:,} in {args.folder}")
    return 0


def _plan(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    check_lora_flags(parser, args)
    if args.gpu is None and args.gpu_memory is None:
        parser.error("give --gpu, such as H100, or --gpu-memory")
    if args.config and not args.gpus:
        parser.error("--config needs --gpus")
    print(f"Measuring {args.model} without its weights. This takes some seconds.", file=sys.stderr, flush=True)
    with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs to the standard output that it sees on import.
        from deepspeed_alst.config import load_config
        from deepspeed_alst.models.loading.lora import Lora
        from deepspeed_alst.models.loading.model import load_model_config
        from deepspeed_alst.planner.cards import CARDS, card_named
        from deepspeed_alst.planner.estimate import Cluster, Estimator
        from deepspeed_alst.planner.report import describe, model_positions, plan, recommend

        cluster = Cluster(args.gpus or 1, args.gpu_memory, args.gpus_per_node, args.host_memory, args.disk)
        if args.gpu is not None:
            if (card := card_named(args.gpu)) is None:
                parser.error(
                    f"--gpu {args.gpu} is none of {', '.join(CARDS)}. For another card give only --gpu-memory."
                )
            cluster = replace(cluster, gpu_memory=args.gpu_memory or card.memory, card=card, capability=card.capability)
        model = load_model_config(args.model, False, args.config_overrides)
        estimator = Estimator(model, cluster, Lora.from_flags(args), args.image_patches)
        if args.config:
            answer = plan(estimator, load_config(args.config), args.length)
        elif length := args.length or model_positions(estimator):
            answer = recommend(estimator, length, args.gpus)
            cluster = replace(cluster, gpus=answer["gpus"])
        else:
            parser.error("this model names no length of its own: give --length")
    if args.json:
        print(json.dumps(answer, indent=2))
    elif args.config:
        print(describe(answer, cluster))
    else:  # Only the config goes to the standard output, so that `> ds_config.json` saves it.
        print(f"{describe(answer, cluster)}\n", file=sys.stderr, flush=True)
        if answer["config"]:
            print(json.dumps(answer["config"], indent=2))
    return 0 if args.config or answer["config"] else 1


def _verify(args: argparse.Namespace) -> int:
    from transformers import AutoConfig, AutoModelForImageTextToText

    from deepspeed_alst.models.structure.families import EXACT, model_class
    from deepspeed_alst.verifier.ranks import Ranks
    from deepspeed_alst.verifier.verify import verify, verify_media

    config = AutoConfig.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    with contextlib.closing(Ranks(2)) as ranks:
        verdict, error, mixers = verify(ranks, config, args.trust_remote_code)
        has_tower = verdict == EXACT and model_class(config) is AutoModelForImageTextToText
        media = verify_media(ranks, config, args.trust_remote_code) if has_tower else {}
    measured = "" if math.isnan(error) else f" The largest relative error is {error:.1e}."
    measured += f" Its recurrent and convolution layers are {mixers}." * bool(mixers)
    print(f"{args.model}: {verdict if verdict == EXACT else f'refused: {verdict}'}.{measured}")
    for modality, (text, *_) in media.items():
        print(f"With {modality}s: {text if text.startswith(EXACT) else f'refused: {text}'}.")
    return int(verdict != EXACT)


def _size(text: str) -> float:
    if (size := size_in_bytes(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB or 1.5TB")
    return size
