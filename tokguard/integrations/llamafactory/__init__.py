"""The guard inside LLaMA-Factory, under `tokguard run` or `install()`."""

from __future__ import annotations

from types import ModuleType

from tokguard.launch import trail
from tokguard.upstream.patching import replace_in_its_package


def guard_training(loader: ModuleType) -> None:
    from tokguard.integrations.llamafactory.run import guarded_data

    replace_in_its_package(loader, "get_dataset", guarded_data)


def guard_export(tuner: ModuleType) -> None:
    from tokguard.integrations.llamafactory.export import guarded_export

    replace_in_its_package(tuner, "export_model", lambda export: guarded_export(tuner, export))


def decline_v1(launcher: ModuleType) -> None:
    trail.leave("declined", "with USE_V1=1, LLaMA-Factory trains without transformers' Trainer; unset it")
