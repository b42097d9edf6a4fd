"""One module for each study. Its `jobs(preset)` lists the work; `findings` reads the results."""

PRESETS = ("quick", "cpu", "paper")
STUDIES: tuple[str, ...] = ("periodic", "sensitivity", "spirals", "samples", "uci", "sweep")
STUDIES += ("images", "continual", "compression", "width", "truncation", "image_samples")
