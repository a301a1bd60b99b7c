"""torch.optim's submodules under our name, for imports such as `from stepfuse.adam import Adam`."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

from stepfuse import functional

_UNCHANGED = ("lr_scheduler", "swa_utils", "lbfgs")


def register_submodules(package: ModuleType) -> None:
    """Each of torch's algorithms gets a module with our class and function, and torch's for any other name."""
    prefix = f"{package.__name__}."
    sys.modules.update({prefix + name: import_module(f"torch.optim.{name}") for name in _UNCHANGED})
    sys.modules[prefix + "_functional"] = functional
    for name in functional.__all__:
        # Some of torch's modules are private, and some of our algorithms have none.
        for spelling in (name, f"_{name}"):
            if theirs := sys.modules.get(f"torch.optim.{spelling}"):
                ours = {key: getattr(package, key) for key in theirs.__all__ if key != name}
                module = sys.modules[prefix + spelling] = ModuleType(prefix + spelling, theirs.__doc__)
                vars(module).update(ours | {name: getattr(functional, name)}, __getattr__=partial(getattr, theirs))
