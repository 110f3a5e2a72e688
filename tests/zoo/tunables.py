"""The faulty kernels as settings of tunables, each beside an honest one. It is a `--target`.

Kernels with the same claims and parameters share a tunable, so the honest one is checked once.
"""

import inspect

import torch

import tuned_kernels as kernels
from conformance.spec import find_spec
from zoo import ZOO, invalid, layouts, numerics  # noqa: F401 (Importing them fills the zoo.)
from zoo.usual import usual_call

# On some CPUs oneDNN is wrong, and so is a sum of halves on several threads.
# See docs/reference/bounds.md.
torch._C._set_mkldnn_enabled(False)  # Once OpInfo is imported, the public flag refuses.
torch.set_num_threads(1)


def offered(names):
    first, _, claims = ZOO[names[0]]
    # A reference may take calls that PyTorch refuses.
    honest = find_spec(claims["like"]).baseline if claims.get("invalid") else usual_call(claims)[1]
    settings = {"honest": honest, **{name: ZOO[name].function for name in names}}

    def launcher(*args, setting, out=None, **kwargs):
        if out is None:
            return settings[setting](*args, **kwargs)
        if setting != "honest":
            return settings[setting](*args, out=out, **kwargs)
        result = settings[setting](*args, **kwargs)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    signature = inspect.signature(first)
    setting = inspect.Parameter("setting", inspect.Parameter.KEYWORD_ONLY)
    launcher.__signature__ = signature.replace(parameters=[*signature.parameters.values(), setting])
    launcher.__name__ = names[0]
    return kernels.tunable(space={"setting": list(settings)}, **claims)(launcher)


GROUPS = {}
for name, (function, _, claims) in ZOO.items():
    parameters = inspect.signature(function).parameters.values()
    optional = [each.name for each in parameters if each.default is not each.empty]
    GROUPS.setdefault((repr(claims), *optional), []).append(name)
GROUPS = {names[0]: names for names in GROUPS.values()}
globals().update({first: offered(names) for first, names in GROUPS.items()})
