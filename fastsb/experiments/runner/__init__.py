"""Runs independent jobs, and keeps their results."""

from fastsb.experiments.runner._job import Job, JobState
from fastsb.experiments.runner._pools import Pool, dask_pool, local_pool, ray_pool
from fastsb.experiments.runner._store import Record, Store
