"""The keys of `GuardConfig` that hold for a whole process and its children."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

VARIABLE = "TOKGUARD_SETTINGS"


@dataclass(frozen=True)
class Settings:
    """From the weakest to the strongest. What a trainer is given itself ranks just below the flags."""

    project: Mapping[str, Any] = field(default_factory=dict)
    script: Mapping[str, Any] = field(default_factory=dict)
    flags: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def inherited(cls) -> Settings | None:
        return cls(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def text(self) -> str:
        return json.dumps(asdict(self))

    def around(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """Lists and tables add up."""
        keys: dict[str, Any] = {}
        for layer in (self.project, self.script, own, self.flags):
            for key, value in layer.items():
                if isinstance(value, list):
                    keys[key] = list(dict.fromkeys([*keys.get(key, ()), *value]))
                else:
                    keys[key] = keys.get(key, {}) | value if isinstance(value, dict) else value
        return keys
