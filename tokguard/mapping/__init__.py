"""`Dataset.map` with the handler checked, and the way to run a row handler on batches."""

from tokguard.mapping.guarded import guarded_map
from tokguard.mapping.rowwise import per_row

__all__ = ["guarded_map", "per_row"]
