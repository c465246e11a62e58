"""`[tool.tokguard]` in pyproject.toml."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def nearest_table() -> tuple[Path | None, dict[str, Any]]:
    """From the working folder upwards, the first file that has the table. Raises ValueError if it cannot be read."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        file = folder / "pyproject.toml"
        if file.is_file() and (table := _table_in(file)) is not None:
            keys = {key.replace("-", "_"): value for key, value in table.items()}
            if isinstance(base := keys.get("base"), str) and (folder / base).is_dir():
                keys["base"] = str(folder / base)
            return file, keys
    return None, {}


def _table_in(file: Path) -> dict[str, Any] | None:
    """Another project's file may be broken, which is none of our business."""
    try:
        content = file.read_bytes()
        if b"tokguard" not in content.lower().replace(b"\0", b""):
            return None
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool", {})
    except (OSError, ValueError) as error:
        raise ValueError(f"{file} cannot be read as TOML in UTF-8: {error}") from error
    table = next((value for name, value in tools.items() if name.lower() == "tokguard"), None)
    if table is not None and not isinstance(table, dict):
        raise ValueError(f"in {file}, tool.tokguard is not a table")
    return table
