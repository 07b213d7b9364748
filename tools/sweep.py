"""Verifies every language and image-text family of transformers, and writes the family table and docs/models.md.

Given names of families, it verifies only those and the others of their classes, and keeps all other verdicts.
"""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from deepspeed_alst.models.structure.families import BY_FRAME, EXACT, TABLE
from deepspeed_alst.verifier.ranks import Ranks
from deepspeed_alst.verifier.verify import Verdict, verify, verify_media

ROOT = Path(__file__).parent.parent
TABLE_PATH = ROOT / "deepspeed_alst/models/structure" / TABLE
PAGE_PATH = ROOT / "docs/models.md"
MARKER = "<!-- `make sweep` writes what follows. -->"
LANGUAGE_CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
VISION_CLASSES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
# Without these arguments, a family's default config cannot be made or has no tower.
CONFIG_ARGUMENTS = {
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "gemma4_unified": {"vision_config": {}},
    "gemma4": {"vision_config": {}, "text_config": {"use_bidirectional_attention": "vision"}},
}
# A verdict that starts like this says that the family could not be tried, and nothing about its code.
UNTESTED = re.compile("its config does not|a tiny copy|transformers has no|no .* could be made")

# In both, a modality is "text", "image" or "video".
FamilyVerdicts = dict[str, dict[str, Verdict]]  # These are by family, then by modality.
ClassVerdicts = dict[str, dict[str, str]]  # These are by modality, then by class name.


def main(named: Sequence[str]) -> None:
    transformers.logging.set_verbosity_error()
    unknown = set(named) - LANGUAGE_CLASSES.keys() - VISION_CLASSES.keys()
    if unknown:
        sys.exit(f"transformers has no language or image-text family called {', '.join(sorted(unknown))}.")
    vision_classes, language_classes = chosen(VISION_CLASSES, named), chosen(LANGUAGE_CLASSES, named)
    ranks = Ranks(2)
    vision = {family: check(ranks, family, transformers.AutoModelForImageTextToText) for family in vision_classes}
    language = {family: check(ranks, family, transformers.AutoModelForCausalLM) for family in language_classes}
    ranks.close()

    by_class: ClassVerdicts = {"text": {}, "image": {}, "video": {}}
    if named:
        by_class = earlier_verdicts(without={*vision_classes.values(), *language_classes.values()})
    add_verdicts(by_class, language_classes, language)
    add_verdicts(by_class, vision_classes, vision)
    write_table(by_class)

    introduction = PAGE_PATH.read_text().split(MARKER)[0] + MARKER
    sections = [
        page_section("Language models", LANGUAGE_CLASSES, language, by_class, ["text"]),
        page_section("Image-text models", VISION_CLASSES, vision, by_class, ["text", "image", "video"]),
    ]
    PAGE_PATH.write_text("\n\n".join([introduction, *sections]) + "\n")


def chosen(class_names: Mapping[str, str], named: Sequence[str]) -> dict[str, str]:
    """Returns the families that have the class of a named one, or all if none is named."""
    classes = {table.get(family) for family in named for table in (LANGUAGE_CLASSES, VISION_CLASSES)}
    return {family: name for family, name in class_names.items() if name in classes or not named}


def earlier_verdicts(without: set[str]) -> ClassVerdicts:
    table = json.loads(TABLE_PATH.read_text())
    return {
        modality: {name: verdict for name, verdict in table[key].items() if name not in without}
        for modality, key in {"text": "families", "image": "image", "video": "video"}.items()
    }


def earlier_row(family: str, class_name: str, section: str) -> list[str]:
    """Returns a family's cells as the page has them."""
    lines = PAGE_PATH.read_text().split(f"## {section}")[1].splitlines()
    line = next(line for line in lines if line.startswith(f"| {family} | {class_name} |"))
    return [text.strip() for text in line.split("|")[3:-1]]


def check(ranks: Ranks, family: str, auto_class: Any) -> dict[str, Verdict]:
    """Returns one family's verdicts by modality. Their details, in brackets, are printed but not returned."""
    try:
        config = transformers.AutoConfig.for_model(family, **CONFIG_ARGUMENTS.get(family, {}))
    except Exception:
        return {"text": Verdict("transformers has no working default config for it")}
    verdicts = {"text": verify(ranks, config, kind=auto_class)}
    if auto_class is transformers.AutoModelForImageTextToText and verdicts["text"].text == EXACT:
        verdicts |= verify_media(ranks, config)
    print(family, verdicts, flush=True)
    return {modality: verdict._replace(text=verdict.text.split(" (")[0]) for modality, verdict in verdicts.items()}


def add_verdicts(by_class: ClassVerdicts, class_names: Mapping[str, str], by_family: FamilyVerdicts) -> None:
    """Adds each family's verdicts under its class. Families can share a class, and then `precedence` decides."""
    for family, class_name in class_names.items():
        for modality, verdict in by_family[family].items():
            earlier = by_class[modality].get(class_name)
            if earlier is None or precedence(verdict.text) > precedence(earlier):
                by_class[modality][class_name] = verdict.text


def precedence(verdict: str) -> int:
    """Ranks verdicts so that a class counts as exact only if each of its families is exact or could not be tried."""
    if UNTESTED.match(verdict):
        return 0
    if verdict == BY_FRAME:
        return 1
    if verdict == EXACT:
        return 2
    return 3


def write_table(by_class: ClassVerdicts) -> None:
    versions = {name: version(name).partition("+")[0] for name in ("torch", "deepspeed", "transformers")}
    table = {"versions": versions, "families": by_class["text"], "image": by_class["image"], "video": by_class["video"]}
    TABLE_PATH.write_text(json.dumps(table, indent=0, sort_keys=True) + "\n")


def page_section(
    title: str,
    class_names: Mapping[str, str],
    by_family: FamilyVerdicts,
    by_class: ClassVerdicts,
    modalities: Sequence[str],
) -> str:
    """Returns a Markdown section with a row for each family and a column for each modality, and prints its summary."""
    header = ["Family", "Class", *(modality.capitalize() for modality in modalities)]
    rows = [header, ["---"] * len(header)]
    exact_counts = dict.fromkeys(modalities, 0)
    for family, class_name in sorted(class_names.items()):
        if family in by_family:
            cells = [cell(by_class[name].get(class_name), by_family[family].get(name)) for name in modalities]
        else:
            cells = earlier_row(family, class_name, title)
        for modality, text in zip(modalities, cells, strict=True):
            if text.startswith(EXACT):
                exact_counts[modality] += 1
        rows.append([family, class_name, *cells])

    counts = ", ".join(f"{count} on {modality}" for modality, count in exact_counts.items())
    summary = f"Exact with transformers {transformers.__version__}, of {len(class_names)} families: {counts}."
    print(summary)
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"## {title}\n\n{summary}\n\n{table}"


def cell(class_verdict: str | None, family_verdict: Verdict | None) -> str:
    """Returns what the page says about one family and modality. `prepare` goes by the verdict of the class."""
    if not class_verdict:
        return ""
    if class_verdict not in (EXACT, BY_FRAME):
        return f"refused: {class_verdict}"
    if family_verdict is None or family_verdict.text != class_verdict:
        return "accepted, as its class is exact under another name"
    text = f"{class_verdict} ({family_verdict.error:.0e})"
    if family_verdict.mixers:
        text += f", mixers {family_verdict.mixers}"
    return text


if __name__ == "__main__":
    main(sys.argv[1:])
