"""Verify every language and image-text family of transformers, and write the tables of `prepare` and docs/models.md."""

import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from deepspeed_alst.models.structure.families import BY_FRAME, EXACT, TABLE
from deepspeed_alst.verifier.ranks import Ranks
from deepspeed_alst.verifier.verify import Verdict, verify, verify_media

ROOT = Path(__file__).parent.parent
MARKER = "<!-- `make sweep` writes what follows. -->"
LANGUAGE = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
VISION = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
# What a family's config cannot be made without, or has no tower without.
NEEDED = {
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "gemma4_unified": {"vision_config": {}},
    "gemma4": {"vision_config": {}, "text_config": {"use_bidirectional_attention": "vision"}},
}


def check(ranks: Ranks, family: str, kind: Any) -> dict[str, Verdict]:
    """By kind of input."""
    try:
        config = transformers.AutoConfig.for_model(family, **NEEDED.get(family, {}))
    except Exception:
        return {"text": Verdict("transformers has no working default config for it")}
    found = {"text": verify(ranks, config, kind=kind)}
    if kind is transformers.AutoModelForImageTextToText and found["text"].text == EXACT:
        found |= verify_media(ranks, config)
    print(family, found, flush=True)
    return {key: verdict._replace(text=verdict.text.split(" (")[0]) for key, verdict in found.items()}


def main() -> None:
    transformers.logging.set_verbosity_error()
    ranks = Ranks(2)
    vision = {family: check(ranks, family, transformers.AutoModelForImageTextToText) for family in VISION}
    language = {family: check(ranks, family, transformers.AutoModelForCausalLM) for family in LANGUAGE}
    ranks.close()

    # Families that share a class count as exact only if all are, or fail for want of a usable default config.
    tables: dict[str, dict[str, str]] = {"text": {}, "image": {}, "video": {}}
    for names, results in ((LANGUAGE, language), (VISION, vision)):
        for family, name in names.items():
            for key, (verdict, *_) in results[family].items():
                tables[key][name] = max(tables[key].get(name, verdict), verdict, key=_rank)
    versions = {name: version(name).partition("+")[0] for name in ("torch", "deepspeed", "transformers")}
    table = {"versions": versions, "families": tables["text"], "image": tables["image"], "video": tables["video"]}
    (ROOT / "deepspeed_alst/models/structure" / TABLE).write_text(json.dumps(table, indent=0, sort_keys=True) + "\n")

    def cell(name: str, found: dict[str, Verdict], key: str) -> str:
        verdict, (own, error, mixers) = tables[key].get(name, ""), found.get(key, Verdict(""))
        if verdict not in (EXACT, BY_FRAME):
            return verdict and f"refused: {verdict}"
        if own != verdict:
            return "accepted, as its class is exact under another name"
        return f"{verdict} ({error:.0e}){f', mixers {mixers}' * bool(mixers)}"

    lines = [(ROOT / "docs/models.md").read_text().split(MARKER)[0] + MARKER]
    for title, names, results, keys in (
        ("Language models", LANGUAGE, language, ["text"]),
        ("Image-text models", VISION, vision, ["text", "image", "video"]),
    ):
        rows = [
            [family, name, *(cell(name, results[family], key) for key in keys)]
            for family, name in sorted(names.items())
        ]
        counts = [f"{sum(row[at].startswith(EXACT) for row in rows)} on {key}" for at, key in enumerate(keys, 2)]
        summary = f"Exact with transformers {transformers.__version__}, of {len(rows)} families: {', '.join(counts)}."
        header = [["Family", "Class", *map(str.capitalize, keys)], ["---"] * (2 + len(keys))]
        lines += ["", f"## {title}", "", summary, "", *(f"| {' | '.join(row)} |" for row in header + rows)]
        print(summary)
    (ROOT / "docs/models.md").write_text("\n".join([*lines, ""]))


def _rank(verdict: str) -> int:
    untested = re.match("its config does not|a tiny copy|transformers has no|no .* could be made", verdict)
    return 0 if untested else 1 if verdict == BY_FRAME else 2 if verdict == EXACT else 3


if __name__ == "__main__":
    main()
