"""Ready-made training scripts, for `python -m` or `torchrun -m`. See docs/how-to/recipes.md."""

import thinwire.hf  # noqa: F401 (it says what to install, if the extra is missing)
