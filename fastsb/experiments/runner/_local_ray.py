"""A Ray on this machine's loopback address, which asks nothing of any other host.

By default a head node listens on the network and reports its usage. Even with reports off, it asks
three clouds' metadata servers where it runs, unless it finds ~/ray_bootstrap_config.yaml.
"""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock


@contextmanager
def start_ray(ray: Any) -> Iterator[Any]:
    """Ray's processes get a home that has the file. The jobs, and the caller, keep their own."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        (own := Path.home() / ".ray").mkdir(exist_ok=True)  # all must read one authentication token
        Path(home, ".ray").symlink_to(own, target_is_directory=True)
        homes = ("HOME", "USERPROFILE")
        for_jobs = {"env_vars": dict.fromkeys(homes, str(Path.home()))}
        for_ray = {
            **dict.fromkeys(homes, home),
            "PYTHONUSERBASE": site.getuserbase(),  # or it would follow the home
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
        }
        # This process read that last variable when it imported Ray.
        with mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False):
            with mock.patch.dict(os.environ, for_ray):
                context = ray.init(
                    "local",
                    include_dashboard=False,
                    logging_level="error",
                    runtime_env=for_jobs,
                )
            with context:
                yield context
