"""The trainers, and ``infer``, which does the whole job in one call."""
