"""The report: one HTML file that needs nothing beside it."""

from fastsb.experiments.report._page import provenance, write_report
from fastsb.experiments.report._sections import Section, section

__all__ = ["Section", "provenance", "section", "write_report"]
