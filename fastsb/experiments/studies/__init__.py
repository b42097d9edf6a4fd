"""Each study's function from a preset to its jobs. `findings` reads their results."""

PRESETS = ("quick", "cpu", "paper")
STUDIES = {  # by name, so that listing them imports nothing
    **{
        name: f"synthetic:{name}_jobs" for name in ("periodic", "sensitivity", "spirals", "samples")
    },
    **{name: f"{name}:jobs" for name in ("uci", "sweep", "images", "continual", "compression")},
    **{name: f"images:{name}_jobs" for name in ("width", "truncation", "image_samples")},
}
