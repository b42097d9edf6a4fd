"""The report: one HTML file that needs nothing beside it."""

from fastsb.experiments.report._page import Section, provenance, section, write_report
