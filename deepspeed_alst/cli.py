"""Implements the `deepspeed-alst` command, with its subcommands `data`, `export`, `plan` and `verify`.

Each subcommand imports the libraries only when it runs, so that `--help` and a wrong flag are answered at once.
"""

import argparse
import contextlib
import json
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from deepspeed_alst.train.arguments import make_parser as make_training_parser

if TYPE_CHECKING:
    from deepspeed_alst.planner.command.estimate import Cluster


def main(argv: list[str] | None = None) -> int:
    """Runs the subcommand that `argv` names, and returns the exit status."""
    if argv is None:
        argv = sys.argv[1:]
    args = _make_parser(argv).parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nStopped by Ctrl-C.", file=sys.stderr)
        return 130


def _make_parser(argv: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("deepspeed-alst")
    parser.add_argument("--version", action="version", version=f"deepspeed_alst {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    data = commands.add_parser("data", help="show what a run would train on; needs no GPU and no weights")
    _add_preview_flags(data)
    data.set_defaults(run=lambda args: _preview_data(data, argv[1:]))  # It parses again, together with its recipe.

    export = commands.add_parser("export", help="make a loadable model from a checkpoint; needs no GPU")
    _add_export_flags(export)
    export.set_defaults(run=_export)

    plan = commands.add_parser(
        "plan", help="find the config to run, what fits and how long a step takes; needs no GPU and no weights"
    )
    _add_plan_flags(plan)
    plan.set_defaults(run=lambda args: _plan(plan, args))

    verify = commands.add_parser("verify", help="check on CPU that a shrunken copy of a model trains exactly")
    _add_verify_flags(verify)
    verify.set_defaults(run=_verify)
    return parser


def _add_preview_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_data_flags(parser)
    add("--max-length", type=token_count, help="tokens in a packed row, such as 4096 or 256K")
    add("--rows", type=at_least(0), default=3, help="how many to show (default: 3)")
    add("--whole", action="store_true", help="show those rows without cuts")
    add("--output-dir", help="keep the tokens there, for the run with this --output-dir")


def _preview_data(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    # The recipe of a training run is accepted whole, although most of its keys mean nothing here.
    training_keys = vars(make_training_parser().parse_args([]))
    args = with_recipe(parser, argv, ignored=training_keys)
    require_flags(parser, args, "--model", "--data", "--max-length")
    settle_data_flags(parser, args)

    from deepspeed_alst.config import Settings
    from deepspeed_alst.corpus.bundles import will_share_prefixes
    from deepspeed_alst.corpus.encode import Encoder
    from deepspeed_alst.corpus.mixture import load_corpora
    from deepspeed_alst.corpus.preview import preview_all
    from deepspeed_alst.models.loading.model import load_model_config

    model_config = load_model_config(args.model, args.trust_remote_code)
    encoder = Encoder.from_flags(args, keeps_chats_together=will_share_prefixes(Settings(), model_config))
    with tempfile.TemporaryDirectory() as scratch:
        training, evaluation = load_corpora(args, encoder, Path(args.output_dir or scratch))
        print(preview_all(training, evaluation, encoder.tokenizer, args.max_length, args.rows, args.whole))
    return 0


def _add_export_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, help="a checkpoints/step-N folder, or a run's folder for its newest")
    add("folder", type=Path, help="a new folder for the model")
    add("--model", help="the model that the run began from (default: as the checkpoint records)")
    add("--trust-remote-code", action="store_true", help="run the model's own Python files")


def _export(args: argparse.Namespace) -> int:
    from deepspeed_alst.train.export_checkpoint import export_checkpoint

    step = export_checkpoint(args.checkpoint, args.folder, args.model, args.trust_remote_code)
    print(f"Saved step {step:,} in {args.folder}")
    return 0


def _add_plan_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="hub name, folder or config.json")
    add("--config", help="DeepSpeed config (default: print the fastest one that fits)")
    add("--gpus", type=at_least(1), help="in all (default without --config: the fewest that would do)")
    add("--gpu", help="A100, H100, H200 or B200, for its memory and its rates")
    add("--gpu-memory", type=_memory_size, help="such as 80GB (default: that of --gpu)")
    add(
        "--length",
        type=token_count,
        help="tokens in a row, such as 128K or 1M (default: the most that fit --config, or else the model's positions)",
    )
    add_override_flag(parser)
    add("--image-patches", type=at_least(1), help="plan for rows full of images of so many patches")
    add("--answers", type=at_least(1), default=16, help="samples of one prompt, for generate (default: 16)")
    add("--answer-length", type=token_count, default=1024, help="tokens in such a sample (default: 1K)")
    add_lora_flags(parser)
    add("--gpus-per-node", type=at_least(1), default=8, help="(default: 8)")
    add("--host-memory", type=_memory_size, default=math.inf, help="of a node (default: no limit)")
    add("--disk", type=_memory_size, default=math.inf, help="of a node (default: no limit)")
    add("--json", action="store_true", help="print JSON")


def _memory_size(text: str) -> float:
    size = size_in_bytes(text)
    if size is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB or 1.5TB")
    return size


def _plan(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    """Prints the planner's answer. Returns 1 if it was asked to find a config and none fits."""
    check_lora_flags(parser, args)
    if args.gpu is None and args.gpu_memory is None:
        parser.error("give --gpu, such as H100, or --gpu-memory")
    if args.config and not args.gpus:
        parser.error("--config needs --gpus")
    print(f"Measuring {args.model} without its weights. This takes some seconds.", file=sys.stderr, flush=True)
    with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs to the standard output that it sees on import.
        from deepspeed_alst.planner.command.report import describe

        answer, cluster = _ask_planner(parser, args)
    if args.json:
        print(json.dumps(answer, indent=2))
    elif args.config:
        print(describe(answer, cluster))
    else:
        # Only the config goes to the standard output, so that `> ds_config.json` saves it.
        print(f"{describe(answer, cluster)}\n", file=sys.stderr, flush=True)
        if answer["config"]:
            print(json.dumps(answer["config"], indent=2))
    return 0 if args.config or answer["config"] else 1


def _ask_planner(parser: argparse.ArgumentParser, args: argparse.Namespace) -> tuple[dict[str, Any], "Cluster"]:
    """Returns the planner's answer, and the cluster that the answer is about."""
    from deepspeed_alst.config import load_config
    from deepspeed_alst.models.loading.lora import Lora
    from deepspeed_alst.models.loading.model import load_model_config
    from deepspeed_alst.models.loading.overrides import with_overrides
    from deepspeed_alst.planner.command.estimate import Estimator
    from deepspeed_alst.planner.command.report import model_positions, plan, recommend
    from deepspeed_alst.planner.costs.prompt_costs import Sampling

    cluster = _cluster_from_flags(parser, args)
    model_config = with_overrides(load_model_config(args.model, trust_remote_code=False), args.config_overrides)
    sampling = Sampling(args.answers, args.answer_length)
    estimator = Estimator(model_config, cluster, Lora.from_flags(args), args.image_patches, sampling)
    if args.config:
        return plan(estimator, load_config(args.config), args.length), cluster
    length = args.length or model_positions(estimator)
    if not length:
        parser.error("this model names no length of its own: give --length")
    answer = recommend(estimator, length, args.gpus)
    return answer, replace(cluster, gpus=answer["gpus"])


def _cluster_from_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> "Cluster":
    from deepspeed_alst.planner.command.estimate import Cluster
    from deepspeed_alst.planner.costs.cards import CARDS, card_named

    cluster = Cluster(
        gpus=args.gpus or 1,
        gpu_memory=args.gpu_memory,
        gpus_per_node=args.gpus_per_node,
        host_memory=args.host_memory,
        disk=args.disk,
    )
    if args.gpu is None:
        return cluster
    card = card_named(args.gpu)
    if card is None:
        parser.error(f"--gpu {args.gpu} is none of {', '.join(CARDS)}. For another card give only --gpu-memory.")
    return replace(cluster, gpu_memory=args.gpu_memory or card.memory, card=card, capability=card.capability)


def _add_verify_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="hub name, folder or config.json")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python files")


def _verify(args: argparse.Namespace) -> int:
    """Prints whether the model trains exactly on text and on each modality. Returns 1 if it does not on text."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    from deepspeed_alst.models.structure.families import EXACT, model_class
    from deepspeed_alst.verifier.ranks import Ranks
    from deepspeed_alst.verifier.verify import verify, verify_media

    config = AutoConfig.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    media_verdicts = {}
    with contextlib.closing(Ranks(2)) as ranks:
        verdict, error, mixers = verify(ranks, config, args.trust_remote_code)
        if verdict == EXACT and model_class(config) is AutoModelForImageTextToText:
            media_verdicts = verify_media(ranks, config, args.trust_remote_code)

    sentences = [f"{args.model}: {verdict}." if verdict == EXACT else f"{args.model}: refused: {verdict}."]
    if not math.isnan(error):
        sentences.append(f"The largest relative error is {error:.1e}.")
    if mixers:
        sentences.append(f"Its recurrent and convolution layers are {mixers}.")
    print(" ".join(sentences))
    for modality, media_verdict in media_verdicts.items():
        if media_verdict.text.startswith(EXACT):
            print(f"With {modality}s: {media_verdict.text}.")
        else:
            print(f"With {modality}s: refused: {media_verdict.text}.")
    return 0 if verdict == EXACT else 1
