"""An export's model card."""

import json
import os
import re
from typing import Any

from toolrl.evaluation.metrics import METRICS
from toolrl.recipe.load import shareable_yaml
from toolrl.recipe.schema import Recipe
from toolrl.yaml_document import to_yaml


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _cell(name: str, result: dict[str, Any]) -> str:
    if (found := result["metrics"].get(name)) is None:
        return ""
    style = ".1%" if METRICS[name].is_share else ".1f"
    return "{} ({} to {})".format(*(format(found[end], style) for end in ("mean", "low", "high")))


def _table(results: list[dict[str, Any]]) -> str:
    names = {"before": "Base model", "warm_start": "After the warm start"}
    headings = [f"After {each['step']} steps" if each["step"] else names.get(each["phase"], "") for each in results]
    rows = [[f"{results[-1]['tasks']} held-out tasks", *headings], ["---"] * (len(results) + 1)]
    measured = [name for name in METRICS if any(name in each["metrics"] for each in results)]
    rows += [[METRICS[name].label.strip(), *(_cell(name, each) for each in results)] for name in measured]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def model_card(
    name: str,
    recipe: Recipe | None,
    prompts: dict[str, Any],
    results: list[dict[str, Any]],
    step: int | None,
    commands: dict[str, str],
) -> str:
    base = {"base_model": recipe.model.name} if recipe and not os.path.isabs(recipe.model.name) else {}
    front = to_yaml({"library_name": "transformers", "pipeline_tag": "text-generation", **base, "tags": ["toolrl"]})
    parts = [f"---\n{front}---", f"# {name}", "Trained to use tools with toolrl. Its base model's licence applies."]
    parts += ["## Serving", "From this folder:", _fenced("\n".join(commands.values()), "sh")]
    parts.append("Send the tools in `tools.json` with each request. A small model expects them just as they are there.")
    for env, prompt in prompts.items():
        if prompt["system"]:
            parts += [f"Its system prompt{f' for `{env}`' * (len(prompts) > 1)}:", _fenced(prompt["system"])]
    parts.append("## Results")
    if results:
        parts += ["Measured by toolrl before the export, with 95% intervals.", _table(results)]
        parts += filter(None, [results[-1].get("model_made")])
    if not results or results[-1]["step"] != step:
        parts.append("These weights have not been evaluated. Run `toolrl eval` on them.")
    elif measured_with := results[-1].get("provenance"):
        parts.append(_fenced(json.dumps(measured_with), "json"))
    if recipe is not None:
        parts += ["## Recipe", _fenced(shareable_yaml(recipe), "yaml")]
    return "\n\n".join(parts) + "\n"
