"""Keeping losses, scores and thresholds exact, whatever the precision and the device of the network.

Half precision is promoted to float32. Work in float64 moves to the CPU from a device that has none, such as
Apple's GPU, and its results return to that device in float32.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial, wraps
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")
Conversion = Callable[[Tensor], Tensor]

HALF = (torch.float16, torch.bfloat16)
CPU = torch.device("cpu")
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def has_float64(device: torch.device) -> bool:
    """Whether a device can hold float64."""
    if device.type in ("cpu", "cuda"):
        return True
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def promoted(tensor: Tensor) -> Tensor:
    """The tensor in float32 if it has half precision, and otherwise itself."""
    return tensor.float() if tensor.dtype in HALF else tensor


def portable(value: T) -> T:
    """A tensor or a prediction in at least float32, and on the CPU if its device has no float64.

    Examples:
        >>> portable(torch.distributions.Normal(torch.zeros(1).bfloat16(), 1)).scale.dtype
        torch.float32
    """
    if not any(each.dtype in HALF or not has_float64(each.device) for each in _tensors(value)):
        return value
    return converted(value, _portable)


def _portable(tensor: Tensor) -> Tensor:
    return promoted(tensor if has_float64(tensor.device) else tensor.cpu())


def portable_module(module: M) -> M:
    """The module, or a copy on the CPU if its device has no float64."""
    return (
        module if origin([*module.parameters(), *module.buffers()]) is None else converted(module, _portable)
    )


def origin(value: Any) -> torch.device | None:
    """The device that `portable` would take a value from, or None if it would leave it in place."""
    return next((each.device for each in _tensors(value) if not has_float64(each.device)), None)


def delivered(value: T, device: torch.device | None) -> T:
    """A result, back on the `origin` of its inputs, with float32 in place of float64."""
    if device is None:
        return value
    return converted(value, lambda each: (each.float() if each.dtype == torch.float64 else each).to(device))


def on_any_device(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that it gets `portable` arguments and runs under `full_precision`."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with full_precision():
            result = function(*map(portable, args), **{name: portable(v) for name, v in kwargs.items()})  # type: ignore[arg-type]
        return delivered(result, origin((args, kwargs)))

    return wrapper


@contextmanager
def full_precision() -> Iterator[None]:
    """Suspend autocast, and the default dtype that Lightning sets for "bf16-true" and "16-true"."""
    with ExitStack() as stack:
        for device in autocast_devices():
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_dtype() in HALF:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        yield


def autocast_devices() -> list[str]:
    """The kinds of device on which autocast is on."""
    return [device for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]


def unrounded(move: Conversion) -> Conversion:
    """What `nn.Module.to` does to each tensor, less any cast to half precision."""

    def convert(tensor: Tensor) -> Tensor:
        moved = move(tensor)
        return tensor.to(moved.device) if moved.dtype in HALF else moved

    return convert


def destination(move: Conversion, device: torch.device) -> torch.device:
    """Where a move by `nn.Module.to` takes a tensor that is on `device`."""
    return move(torch.empty(0, dtype=torch.float32, device=device)).device


def keeping_float64(move: Conversion) -> Conversion:
    """`unrounded`, for float64 state, which goes to the CPU in place of a device that cannot hold it."""
    return unrounded(move) if has_float64(destination(move, CPU)) else Tensor.cpu


def constant(values: tuple[float, ...], like: Tensor) -> Tensor:
    """Numbers in the dtype and on the device of `like`, copied there only once. Do not write to them."""
    if torch.compiler.is_compiling():
        return like.new_tensor(values)
    return _constant(values, like.dtype, like.device)


@lru_cache(maxsize=64)
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def converted(value: T, convert: Conversion) -> T:
    """A copy with each tensor converted, through containers, distributions, and the modules they call."""
    copies: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if id(item) in copies:
            return copies[id(item)]
        if isinstance(item, Tensor):
            return copies.setdefault(id(item), convert(item))
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(visit, item))
        if type(item) in (tuple, list):
            return type(item)(map(visit, item))
        if isinstance(item, dict):
            return {name: visit(each) for name, each in item.items()}
        if isinstance(item, MethodType):
            return MethodType(item.__func__, visit(item.__self__))
        if isinstance(item, partial):
            return partial(visit(item.func), *visit(item.args), **visit(item.keywords))
        if isinstance(item, weakref.ref):
            # A transform caches its inverse this way, which would lead back to the original.
            return None
        if isinstance(item, nn.Module) or _is_followed(item):
            copy = copies[id(item)] = object.__new__(type(item))
            vars(copy).update({name: visit(each) for name, each in vars(item).items()})
            return copy
        return item

    return visit(value)


def _is_followed(value: Any) -> bool:
    """Whether a value is a part of a prediction or a region, whose attributes may hold tensors."""
    if isinstance(value, Distribution | Transform | Constraint):
        return True
    own = any(base.__module__.startswith("torchregress.") for base in type(value).__mro__)
    return own and hasattr(value, "__dict__") and not isinstance(value, nn.Module)


def _tensors(value: Any) -> Iterator[Tensor]:
    """The tensors that a value holds, outside of modules."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, tuple | list):
            # A list of labels or numbers may be as long as the data.
            pending += [] if item and isinstance(item[0], str | int | float) else item
        elif _is_followed(item) and id(item) not in seen:
            seen.add(id(item))
            pending += vars(item).values()
