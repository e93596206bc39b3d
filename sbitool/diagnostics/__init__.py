"""``check``, which gives a verdict on a posterior, and the diagnostics behind it."""

from .classifiers import c2st, lc2st
from .kernels import log_kernel, mmd
from .ranks import coverage, sbc, tarp
from .verdict import check

__all__ = ["c2st", "check", "coverage", "lc2st", "log_kernel", "mmd", "sbc", "tarp"]
