"""The compiled extension, the rules of its operators, and their plain PyTorch versions."""

from sjlt._backend import fallback, rules

fallback.register()
rules.register()
