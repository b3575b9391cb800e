"""`toolrl doctor`."""

import json
from typing import Any

from toolrl.cli.options import AsJson
from toolrl.display.text import labelled, make_console

_EXTRAS = {"vllm": ("vllm",), "tools": ("mcp", "pydantic_monty"), "reasoning": ("math_verify", "reasoning_gym")}


def _examine() -> dict[str, Any]:
    import importlib.util
    import platform
    import shutil

    from toolrl.engines.hardware import Hardware, describe_devices
    from toolrl.engines.loading import choose_engine
    from toolrl.errors import install_hint
    from toolrl.runs.folder import library_versions

    hardware = Hardware.detect()
    choice = choose_engine("auto", hardware, None)
    return {
        "platform": platform.platform(),
        "devices": describe_devices(),
        "dtype": hardware.dtype_name,
        "engine": choice.name,
        "why": choice.note,
        "free_disk_gb": round(shutil.disk_usage(".").free / 1e9, 1),
        "versions": library_versions(),
        "missing_extras": {
            extra: install_hint(extra)
            for extra, modules in _EXTRAS.items()
            if not all(map(importlib.util.find_spec, modules))
        },
    }


def doctor(as_json: AsJson = False) -> None:
    """Show the devices, the versions, and the engine that `auto` would pick."""
    found = _examine()
    if as_json:
        print(json.dumps(found))
        return
    lines = [("Platform", found["platform"]), *(("Device", device) for device in found["devices"])]
    lines.append(("Engine", found["why"]))
    if found["dtype"] == "float32":
        lines.append(("Speed", "this hardware lacks bfloat16, so training takes about three times as long"))
    lines.append(("Free disk here", f"{found['free_disk_gb']} GB"))
    lines.append(("Versions", ", ".join(f"{name} {version}" for name, version in found["versions"].items())))
    lines += [(f"The extra `{extra}` is missing", hint) for extra, hint in found["missing_extras"].items()]
    for label, text in lines:
        make_console().print(labelled(label, text), soft_wrap=True)
