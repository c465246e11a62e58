"""The one configuration for Python, the command line and YAML."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from tokguard.launch.settings import Settings
from tokguard.report import Severity
from tokguard.rules import RULES
from tokguard.text import unknown


class GuardConfig(BaseModel):
    """How the guard reacts. `docs/configuration.md` describes each key."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_enum_values=True, defer_build=True)

    on_error: Literal["raise", "warn"] = "raise"
    repair: bool = True
    ignore: tuple[str, ...] = ()
    severity: dict[str, Severity] = Field(default_factory=dict)
    base: str | None = None
    repair_tokens: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown("key", str(key), cls.model_fields))
        return values

    @field_validator("ignore", "repair_tokens", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else () if value is None else value

    @field_validator("base", mode="before")
    @classmethod
    def _path_or_name(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("ignore", "severity")
    @classmethod
    def _known_rules(cls, names: Collection[str]) -> Collection[str]:
        for name in names:
            if name not in RULES:
                raise ValueError(unknown("rule", name, RULES))
        return names


def as_config(value: GuardConfig | Mapping[str, Any] | None) -> GuardConfig:
    return GuardConfig.model_validate({} if value is None else value)


def configured(own: GuardConfig | Mapping[str, Any] | None) -> GuardConfig:
    """For a run, which also has the settings of `install()` and `tokguard run`."""
    config, settings = as_config(own), Settings.inherited()
    return config if settings is None else as_config(settings.around(checked_keys(config)))


def checked_keys(given: GuardConfig | Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set, as plain values. Raises a ValueError of one line."""
    try:
        return as_config(given).model_dump(mode="json", exclude_unset=True, warnings=False)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ValueError(f"{place}{': ' * bool(place)}{first['msg'].removeprefix('Value error, ')}") from None
