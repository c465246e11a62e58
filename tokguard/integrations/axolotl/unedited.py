"""The plugin in a configuration that does not list it."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from tokguard.upstream.patching import replace_in_its_package

_PLUGIN = "tokguard.integrations.axolotl.TokGuardPlugin"


def add_the_plugin(module: ModuleType) -> None:
    replace_in_its_package(module, "prepare_plugins", _with_ours)


def _with_ours(prepare: Callable[[Any], None]) -> Callable[[Any], None]:
    def prepare_plugins(cfg: Any) -> None:
        if _PLUGIN not in (listed := cfg.get("plugins") or []):
            cfg["plugins"] = [*listed, _PLUGIN]
        prepare(cfg)

    return prepare_plugins
