"""A method: the backbone, loss, constraint and calibrator that make a model, before any data is seen."""

import copy
import inspect
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError, require_known, unknown
from torchregress._utils.registry import import_path, is_registered, lookup, registered
from torchregress.backbones import Backbone
from torchregress.calibration import Calibrator
from torchregress.calibration.recalibration import Recalibration
from torchregress.losses import Loss, as_loss

MAX_MEMBERS = 256
BASES = {"backbone": Backbone, "loss": Loss, "calibrator": Calibrator, "recalibration": Recalibration}


@dataclass(frozen=True)
class Part:
    """How to make one part of a model, which may need facts of the data, such as the number of targets.

    Attributes:
        source: A class or function to call, or a finished module, which is copied.
        arguments: Its keyword arguments. One that is None is left to training or to its default, and one
            that is a `Part` is built first.

    Examples:
        >>> Part(torch.nn.Linear, {"out_features": 2}).build(in_features=3, members=4)
        Linear(in_features=3, out_features=2, bias=True)
    """

    source: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> Any:
        """The class, whose attributes declare what the part is."""
        return self.source if isinstance(self.source, type) else type(self.source)

    @property
    def name(self) -> str:
        named = self.source if inspect.isroutine(self.source) else self.kind
        return named.__name__ if is_registered(named) else import_path(named)

    def with_arguments(self, **arguments: Any) -> Self:
        return replace(self, arguments={**self.arguments, **arguments})

    def build(self, *leading: Any, **facts: Any) -> Any:
        """The part, made with its arguments and with those of the `facts` that its signature names."""
        given = {key: value for key, value in self.arguments.items() if value is not None}
        arguments = {key: value.build() if isinstance(value, Part) else value for key, value in given.items()}
        positional = *leading, *arguments.pop("_args_", ())
        if isinstance(self.source, nn.Module):
            if arguments:
                raise InputError(f"{self.name} is made already, so it cannot take {min(arguments)}.")
            return copy.deepcopy(self.source)
        signature = inspect.signature(self.source)
        accepted = signature.parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
            require_known(f"argument of {self.name}", arguments, accepted)
        # A functools.partial has settled its own keywords.
        open_ = accepted.keys() - getattr(self.source, "keywords", {}).keys()
        arguments = {key: facts[key] for key in facts.keys() & open_} | arguments
        try:
            signature.bind(*positional, **arguments)
        except TypeError as error:
            raise InputError(f"Cannot make {self.name}: {error}. Add it to the config.") from None
        return self.source(*positional, **arguments)

    def state(self) -> dict[str, Any]:
        """Built-in values only. A part that is not registered keeps its name just for a message."""
        plain = {key: value for key, value in self.arguments.items() if is_plain(value)}
        return {"name": self.name, "arguments": plain, "own": not is_registered(self.source)}

    @classmethod
    def from_state(cls, role: str, state: Mapping[str, Any], given: Any = None) -> Self:
        """The part that `state` describes, without importing anything.

        Args:
            role: "backbone", "loss", "calibrator" or "recalibration".
            given: For a part of the user's own, an instance, or its class, which gets the saved arguments.
        """
        name = state["name"]
        if given is None and state["own"]:
            raise InputError(f"The model has a {role} of your own, {name}. Pass a new one as {role}=.")
        if given is None:
            return cls(lookup(name, BASES[role], role), state["arguments"])
        if not state["own"] and name in registered(BASES[role]):
            raise InputError(f"The model's {role} is {name}, which the file describes. Leave out {role}=.")
        return cls(given) if isinstance(given, nn.Module) else cls(given, state["arguments"])


@dataclass(frozen=True)
class Constraint:
    """What the predictions must obey, in the user's units.

    Attributes:
        low, high: The ends of a range: a number, None for no bound, or a list with one for each target.
        total: What the targets add up to, if they lie on a simplex.
        spectral_norm: A cap on how far each layer can stretch its input.
        inferred: Whether limits that the training targets keep to, such as never being negative, apply.
    """

    low: Any = None
    high: Any = None
    total: float | None = None
    spectral_norm: float | None = None
    inferred: bool = True

    def range(self, d: int) -> Tensor:
        """Each target's least and greatest value, (2, d), infinite where none is declared."""
        given = (self.low, self.high) if self.total is None else (0, self.total)
        ends = torch.stack([_ends(given[0], d, -math.inf), _ends(given[1], d, math.inf)])
        if not (ends[0] < ends[1]).all():
            raise InputError(
                f"A declared range needs low < high, not {ends[0].tolist()} and {ends[1].tolist()}."
            )
        return ends


@dataclass(frozen=True)
class Method:
    """What `configs/method/*.yaml` describes, and what a user can put together by hand.

    Attributes:
        name: What messages call it.
        loss: A `Loss`, or a plain elementwise loss of torch.
        backbone: A `Backbone`, or any network from a batch of inputs to features (n, h).
        calibrator: What makes the regions.
        constraint: What the predictions must obey.
        recalibration: A correction of the predicted distribution, before the calibrator.
        coverage: The coverage that training aims at, which fixes quantile levels and SLS's frontier.
        point: "mean", "median" or "mode".
        members: The size of the ensemble.
        bend: Whether a skewed target may be modelled on the scale of a logarithm or a power.
        point_masses: Whether values that many rows share get a probability of their own.
        stack: Whether boosted trees, a kernel and other learners may correct the network.
        calibrate: Whether a fit holds rows out to calibrate on.
        strategy: How: on a "split", by "cross"-conformal folds, or as the number of rows suits ("auto").
        by_group: Whether each group has its own threshold.
        covers: "weight" or "exposure", if the coverage is a proportion of that and not of the rows.
        frozen: Whether a user's own backbone keeps its weights.
        seed: That of the first weights and of the split.

    Examples:
        >>> from torchregress.backbones import MLP
        >>> from torchregress.calibration import JointBox
        >>> from torchregress.losses import GaussianNLLLoss
        >>> method = Method("mine", Part(GaussianNLLLoss), Part(MLP, {"width": 32}), Part(JointBox))
        >>> Method.from_state(method.state()) == method
        True
    """

    name: str
    loss: Part
    backbone: Part
    calibrator: Part
    constraint: Constraint = Constraint()
    recalibration: Part | None = None
    coverage: float = 0.9
    point: str = "mean"
    members: int = 1
    bend: bool = False
    point_masses: bool = False
    stack: bool = False
    calibrate: bool = True
    strategy: str = "split"
    by_group: bool = False
    frozen: bool = False
    seed: int = 0
    covers: str | None = None

    def __post_init__(self) -> None:
        if self.point not in (points := ("mean", "median", "mode")):
            raise unknown("point", self.point, points)
        if self.strategy not in (strategies := ("auto", "split", "cross")):
            raise unknown("calibration.strategy", self.strategy, strategies)
        if not isinstance(self.members, Integral) or not 1 <= self.members <= MAX_MEMBERS:
            raise InputError(f"method.members must be from 1 to {MAX_MEMBERS}, not {self.members!r}.")
        if not issubclass(self.calibrator.kind, Calibrator):
            raise InputError(
                f"A calibrator must be a subclass of Calibrator, which {self.calibrator.name} is not."
            )
        if self.covers not in (None, *(measures := ("weight", "exposure"))):
            raise unknown("calibration.by", self.covers, measures)
        if self.frozen and not self.own_backbone:
            raise InputError("Only a backbone of your own can be frozen. Leave out backbone.frozen.")

    def __str__(self) -> str:
        return f"method={self.name}"

    @property
    def own_backbone(self) -> bool:
        """Whether the backbone gives features, to which an output layer is added."""
        return not (isinstance(self.backbone.source, type) and issubclass(self.backbone.source, Backbone))

    @property
    def linear(self) -> bool:
        """Whether the linear start is the whole model."""
        return not self.own_backbone and self.backbone.kind.linear

    @property
    def trains_frontier(self) -> bool:
        """Whether the calibrator scores by a frontier, which has its own stage of training."""
        return "context" in self.calibrator.kind.accepts

    def build_loss(self, p: int, d: int) -> Loss:
        """The loss, for `p` features and `d` targets."""
        levels = sorted({0.25, 0.5, 0.75, *box_levels(self.coverage, d)})
        facts = {"p": p, "d": d, "members": self.members, "coverage": self.coverage}
        return as_loss(self.loss.build(**facts, quantiles=levels, expectiles=levels))

    def state(self) -> dict[str, Any]:
        """Built-in values only."""
        state = {each.name: getattr(self, each.name) for each in fields(self)}
        parts = {role: state[role].state() for role in BASES if state[role] is not None}
        return state | parts | {"constraint": asdict(self.constraint)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], **own: Any) -> Self:
        """The inverse of `state`, given the user's `own` backbone, loss or calibrator again."""
        parts = {role: Part.from_state(role, state[role], own.get(role)) for role in BASES if state[role]}
        return cls(**{**state, **parts, "constraint": Constraint(**state["constraint"])})


def box_levels(coverage: float, d: int) -> list[float]:
    """The two quantile levels that give `d` independent targets a joint coverage.

    Examples:
        >>> box_levels(0.9, 1), box_levels(0.81, 2)
        ([0.05, 0.95], [0.05, 0.95])
    """
    tail = (1 - coverage ** (1 / d)) / 2
    return [round(tail, 15), round(1 - tail, 15)]


def is_plain(value: Any) -> bool:
    """Whether a value is made of built-in types alone, so that a file that holds it loads safely."""
    if type(value) is dict:
        return all(map(is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _ends(given: object, d: int, absent: float) -> Tensor:
    ends = [absent if end is None else end for end in (given if isinstance(given, list) else d * [given])]
    if len(ends) != d or not all(isinstance(end, Real) for end in ends):
        raise InputError(f"A bound must be a number, null, or a list of {d} of those, not {given!r}.")
    return torch.tensor(ends, dtype=torch.float64)
