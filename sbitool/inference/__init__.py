"""The trainers, and ``infer``, which does the whole job in one call."""

from .infer import infer
from .snpe import NPE, SNPE

__all__ = ["NPE", "SNPE", "infer"]
