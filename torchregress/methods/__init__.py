"""Methods on Lightning: their configs, their modules, and the recipe that fits them."""

from typing import TYPE_CHECKING

from torchregress._utils.exports import lazy

if TYPE_CHECKING:
    from torchregress.methods.config import Config, compose
    from torchregress.methods.fitting import Fit, fit
    from torchregress.methods.method_calibration import MethodCalibration
    from torchregress.methods.method_module import MethodModule
    from torchregress.methods.module import RegressionModule
    from torchregress.methods.stopping import BestWeights

__all__ = [
    "BestWeights",
    "Config",
    "Fit",
    "MethodCalibration",
    "MethodModule",
    "RegressionModule",
    "compose",
    "fit",
]
__getattr__ = lazy(
    __name__,
    {
        "config": ["Config", "compose"],
        "fitting": ["Fit", "fit"],
        "method_calibration": ["MethodCalibration"],
        "method_module": ["MethodModule"],
        "module": ["RegressionModule"],
        "stopping": ["BestWeights"],
    },
)
