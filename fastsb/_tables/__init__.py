"""Users' tables: reading and writing them, and what their columns mean."""

from fastsb._tables._columns import Column

__all__ = ["Column"]
