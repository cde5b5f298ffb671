import contextlib
import os
import tempfile

from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.fixtures", "tests.support.isolation", "tests.support.selection"]

# The suite needs no network, and leaves the user's caches alone. TRL would also send telemetry.
_cache = tempfile.TemporaryDirectory(prefix="thinwire-tests-")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=_cache.name)
os.environ.update(XDG_STATE_HOME=_cache.name)
# wandb would upload its runs, and report errors and usage.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update({f"WANDB_{kind}_DIR": _cache.name for kind in ("CACHE", "CONFIG", "DATA")})
# Other tests keep the other cores busy, and idle threads would spin. Tests of threads ask for more.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
if hasattr(os, "SCHED_BATCH"):
    # A thread that wakes then preempts no other. With more workers than cores, Gloo's threads would do so at
    # every message, and spin on the lock of the one they preempted. Collectives take less than half the time.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
