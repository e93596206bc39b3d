"""The trainers, and ``infer``, which does the whole job in one call."""

from .comparison import compare_models
from .infer import infer
from .methods import FMPE, NLE, NRE
from .snpe import NPE, SNPE

__all__ = ["FMPE", "NLE", "NPE", "NRE", "SNPE", "compare_models", "infer"]
