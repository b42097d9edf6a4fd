"""Each study's function from a preset to its jobs. `findings` reads their results."""

# Stored results are found by their jobs' settings, so a preset may gain jobs and never lose one.
PRESETS = ("quick", "cpu", "long", "gpu", "paper")
GPU_STUDIES = ("compression", "images")  # all that the gpu preset has, the more decisive first
PUBLISHED_SCALE = ("gpu", "paper")
WITH_DEFAULTS = ("long", "gpu", "paper")  # whose tables also have fastsb's default training
STUDIES = {  # by name, so that listing them imports nothing
    **{
        name: f"synthetic:{name}_jobs" for name in ("periodic", "sensitivity", "spirals", "samples")
    },
    **{name: f"{name}:jobs" for name in ("uci", "sweep", "images", "continual", "compression")},
    "mnist": "images:mnist_jobs",
    "tradeoff": "compression:tradeoff_jobs",
    **{name: f"images:{name}_jobs" for name in ("width", "truncation", "image_samples")},
}
