"""The report: one HTML file that needs nothing beside it."""

from fastsb.experiments.report._page import write_report
from fastsb.experiments.report._sections import Section, section

__all__ = ["Section", "section", "write_report"]
