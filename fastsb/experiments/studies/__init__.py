"""One module for each study. Its `jobs(preset)` lists the work; `findings` reads the results."""

PRESETS = ("quick", "cpu", "paper")
STUDIES = ("periodic", "sensitivity", "spirals", "samples", "uci", "sweep")
