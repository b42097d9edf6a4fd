"""Every public job at a small and a large size, beside what a user would write in its place.

A row is a function from a size to two functions, fastsb's and the rival's, under `@job`. The sizes
are odd on purpose: no kernel is tuned on them.
"""

from bench.breadth import deployment, estimators, files, fitting, functional, modules, predictions
from bench.breadth._registry import JOBS
