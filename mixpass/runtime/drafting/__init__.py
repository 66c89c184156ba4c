"""Draft tokens for speculative decoding.

The engine draws each token from the model as usual and keeps a draft only if it equals the draw. So a drafter
changes how many steps a request takes, and never its output.
"""

from mixpass.runtime.drafting.drafters import GREEDY, Drafter, Drafters, ModelDrafter, MtpDrafter

__all__ = ["GREEDY", "Drafter", "Drafters", "ModelDrafter", "MtpDrafter"]
