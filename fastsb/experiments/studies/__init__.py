"""Each study's function from a preset to its jobs. `findings` reads their results."""

# Stored results are found by their jobs' settings, so a preset may gain jobs and never lose one.
PRESETS = ("quick", "cpu", "long", "gpu", "paper")
# The gpu preset has only these, with the more decisive one first.
GPU_STUDIES = ("compression", "images")
PUBLISHED_SCALE = ("gpu", "paper")
# The tables of these presets also show fastsb's default training.
WITH_DEFAULTS = ("long", "gpu", "paper")
STUDIES = {  # The functions are given by name, so that listing the studies imports nothing.
    **{
        name: f"synthetic:{name}_jobs" for name in ("periodic", "sensitivity", "spirals", "samples")
    },
    **{name: f"{name}:jobs" for name in ("uci", "sweep", "images", "continual", "compression")},
    "mnist": "images:mnist_jobs",
    "tradeoff": "compression:tradeoff_jobs",
    **{name: f"images:{name}_jobs" for name in ("width", "truncation", "image_samples")},
}
