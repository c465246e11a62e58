"""The one configuration for Python, the command line and YAML."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from tokguard import catalogue
from tokguard.report import Finding, Severity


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
                raise ValueError(catalogue.unknown("key", str(key), cls.model_fields))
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
            if name not in catalogue.rules():
                raise ValueError(catalogue.unknown("rule", name, catalogue.rules()))
        return names

    def _retold(self, finding: Finding) -> Finding:
        """A host's subclass puts each finding in that host's terms: its settings in the help, its row numbers."""
        return finding


def as_config(value: GuardConfig | Mapping[str, Any] | None) -> GuardConfig:
    return GuardConfig.model_validate({} if value is None else value)
