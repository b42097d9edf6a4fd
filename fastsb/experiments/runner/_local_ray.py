"""A Ray on this machine's loopback address, which asks nothing of any other host.

By default a head node listens on the network and reports its usage. Even with reports off, it asks
three clouds' metadata servers where it runs, unless it finds ~/ray_bootstrap_config.yaml.
"""

import os
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from fastsb._files import write_atomically


@contextmanager
def start_ray(ray: Any) -> Iterator[Any]:
    """Ray's processes get a home that has the file. It lasts, as Ray keeps its token there."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = cache / "fastsb" / "ray"
    write_atomically(home / "ray_bootstrap_config.yaml", b"provider: {type: local}")
    environment = {
        **dict.fromkeys(("HOME", "USERPROFILE"), str(home)),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
        # The jobs' packages and data must not move with the home.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": str(cache),
    }
    if data := os.environ.get("FASTSB_DATA"):
        environment["FASTSB_DATA"] = str(Path(data).expanduser())
    # This process read the loopback setting when it imported Ray.
    with mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False):
        with mock.patch.dict(os.environ, environment):
            context = ray.init("local", include_dashboard=False, logging_level="error")
        with context:
            yield context
