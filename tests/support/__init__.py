"""What tests of several packages share: workers as threads or processes, and small models."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"
