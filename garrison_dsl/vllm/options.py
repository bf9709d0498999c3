"""The plug-in's settings, which are the object `garrison` in vLLM's `--additional-config`."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import garrison_dsl as gq
from garrison_dsl.errors import error

METHOD = "garrison"
EXAMPLE = """--additional-config '{"garrison": {"format": "nf4"}}'"""
_TYPES = {"format": str, "spec": str, "activations": str, "skip": list, "static_activations": bool}
_KINDS = {str: "a string", list: "a list of names", bool: "true or false"}


@dataclass(frozen=True)
class Options:
    format: gq.Format | None = None
    activations: gq.Format | None = None
    skip: tuple[str, ...] = ()
    static_activations: bool = False

    @staticmethod
    def parse(given: Any) -> Options:
        if not isinstance(given, dict):
            raise error(f"the settings of garrison cannot be {given!r}", f"give an object, as in {EXAMPLE}")
        for key, value in given.items():
            if key not in _TYPES:
                raise error(f"garrison has no setting '{key}'", f"use {', '.join(_TYPES)}")
            if not isinstance(value, _TYPES[key]) or (
                key == "skip" and not all(isinstance(x, str) for x in given[key])
            ):
                raise error(f"the setting '{key}' cannot be {value!r}", f"give {_KINDS[_TYPES[key]]}")
            if key not in ("format", "static_activations") and "format" not in given:
                raise error(
                    f"the setting '{key}' is for quantizing a float model", "give 'format' too, or leave it out"
                )
        spec = gq.load(given["spec"]) if "spec" in given else gq.loads("")
        format, activations = (spec.format(given[key]) if key in given else None for key in ("format", "activations"))
        return Options(format, activations, tuple(given.get("skip", ())), given.get("static_activations", False))

    def skipped(self, layers: list[str]) -> set[str]:
        """The layers that `skip` covers. An entry matches whole parts of a name, so "layers.1" is not "layers.10"."""
        skipped: set[str] = set()
        for pattern in self.skip:
            if not (covered := {name for name in layers if fnmatchcase(f".{name}.", f"*.{pattern}.*")}):
                fix = f"give a part of one of vLLM's names, such as '{layers[len(layers) // 2]}'"
                raise error(f"skip has '{pattern}', which names no layer", fix)
            skipped |= covered
        return skipped
