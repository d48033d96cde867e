"""`check_loss`: the contract of a loss, as a test that anyone can run."""

import inspect
import io
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import transform_to

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress.distributions.conformance import require
from torchregress.distributions.law import Law
from torchregress.losses.base import Call, Loss
from torchregress.losses.objective import Network, Objective
from torchregress.losses.point import as_loss
from torchregress.predictions import Point, Quantiles

ROWS = 60
FEATURES = 3
TRAINING_STEPS = 15
LARGE_OUTPUT = 20.0

_PREDICTIONS = {
    "point": Point,
    "quantiles": Quantiles,
    "expectiles": Quantiles,
    "distribution": Law,
    "region": Point,
}
_ROLES = frozenset({"exposure", "propensity", "x_error", "y_error", "lower", "upper", "entry"})
_STEPS = ("screen", "start", "outputs", "objective", "criterion", "finish", "effects")


def check_loss(loss: nn.Module, d: int = 1, *, train: bool = True) -> None:
    """Check that a loss keeps the contract of `Loss`, on seeded random data.

    Called directly, it must get shapes, reductions, masks, weights, gradients and half precision right. As a
    method, its objective must start and train, its prediction must be what it declares, a likelihood must
    agree with its distribution, and its state dict must hold all that it fits. The checks run on copies, on
    the CPU, and leave the random generator as it was.

    Args:
        loss: An untrained `Loss`, or a plain torch loss that `as_loss` takes. If its `forward` takes other
            arguments than outputs and targets, its `example_call` must give them.
        d: The number of targets.
        train: Whether to check it as a method too. Set it to False for a loss that is only called directly.

    Raises:
        AssertionError: With each failed check: what was found, what was expected, and how to mend it.

    Examples:
        >>> from torchregress.losses import GaussianNLLLoss
        >>> check_loss(GaussianNLLLoss(), d=2)
    """
    if not isinstance(d, int) or d < 1:
        raise InputError(
            f"d is the number of targets, so it must be a whole number of at least 1, not {d!r}."
        )
    loss = deepcopy(as_loss(loss)).cpu().float().eval()
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        failures = _failures(loss, d, train)
    if failures:
        raise AssertionError("\n\n".join([f"{type(loss).__name__} fails with d={d}.", *failures]))


def _failures(loss: Loss, d: int, train: bool) -> list[str]:
    """The failures of the first group of checks that has any, since later groups rely on earlier ones."""
    if failures := _run([_declarations, _start] if train else [_declarations], loss, d):
        return failures
    # Some losses cannot be called before they have seen the training targets.
    started = deepcopy(loss)
    if train:
        torch.default_generator.manual_seed(0)
        _started(started, _batch(loss, d))
    if failures := _run([_shapes], started, d):
        return failures
    if started.example_call(_batch(loss, d)["y"]) is not None:
        calls = [_reductions, _masks, _weights, _finite_gradients, _gradients, _half_precision, _minimum]
        failures = _run(calls, started, d)
    elif not train:
        raise InputError(f"This {type(loss).__name__} serves only as a method, so it needs train=True.")
    steps = [_inputs, _training, _finish, _prediction, _likelihood, _state_dict] if train else []
    return failures + _run(steps, loss, d)


def _run(checks: Sequence[Callable[[Loss, int], None]], loss: Loss, d: int) -> list[str]:
    """A message for each check that fails. A check's docstring says what it expects, and the remedy."""
    failures = []
    for check in checks:
        torch.default_generator.manual_seed(0)
        try:
            check(deepcopy(loss), d)
        except Exception as error:
            found = str(error) if isinstance(error, AssertionError) else f"It raised {error!r}."
            failures.append(f"{check.__name__[1:]}: {found}\n{inspect.getdoc(check)}")
    return failures


def _require_close(found: Tensor, expected: Tensor, what: str, tolerance: float = 1e-4) -> None:
    require(
        found.shape == expected.shape, f"{what}: shape {tuple(found.shape)}, not {tuple(expected.shape)}."
    )
    found, expected = found.detach().double(), expected.detach().double()
    wrong = ~found.isclose(expected, rtol=tolerance, atol=tolerance)
    if wrong.any():
        raise AssertionError(f"{what}: {found[wrong][0]:.6g}, where {expected[wrong][0]:.6g} was expected.")


def _batch(loss: Loss, d: int) -> Batch:
    """Rows whose targets depend on x and lie in the loss's support, with each role that it reads."""
    x = torch.randn(ROWS, FEATURES)
    signal = 1 + 0.3 * x[:, torch.arange(d) % FEATURES]
    if loss.support.is_discrete:
        least, most = (getattr(loss.support, end, None) for end in ("lower_bound", "upper_bound"))
        y = torch.poisson(signal.exp()).clamp(least or 0, most)
    else:
        y = transform_to(loss.support)(signal + 0.3 * torch.randn(ROWS, d))
    censored = torch.rand(ROWS, d)
    roles = {
        "exposure": torch.rand(ROWS) + 0.5,
        "propensity": 0.2 + 0.7 * torch.rand(ROWS),
        "x_error": 0.2 * torch.rand(ROWS, FEATURES),
        "y_error": 0.2 + 0.1 * torch.rand(ROWS, d),
        "lower": y.masked_fill(censored < 0.1, -torch.inf),
        "entry": y.amin(1) - y.amin(1).abs() / 2,
        "upper": y.masked_fill(censored > 0.8, torch.inf),
    }
    if "entry" in loss.roles:
        roles["lower"] = roles["lower"].maximum(roles["entry"][:, None])
    return {"x": x, "y": y, "weight": torch.rand(ROWS) + 0.5} | {role: roles[role] for role in loss.roles}


def _example(loss: Loss, d: int, n: int = 6) -> Call:
    call = loss.example_call(_batch(loss, d)["y"][:n])
    assert call is not None
    call.y_pred = call.y_pred.detach().requires_grad_()
    return call


def _value(loss: Loss, call: Call, reduction: str = "mean", **options: Tensor) -> Tensor:
    loss.reduction = reduction
    return loss(call.y_pred, call.target, **call.extras, **options)


def _rows(call: Call, rows: Tensor | list[int]) -> Call:
    return Call(
        call.y_pred[rows], call.target[rows], {name: each[rows] for name, each in call.extras.items()}
    )


def _gradient(value: Tensor, y_pred: Tensor) -> Tensor:
    return torch.autograd.grad(value, y_pred)[0]


def _declarations(loss: Loss, d: int) -> None:
    """The attributes and sizes of a loss must be those that `Loss` documents, and training's steps belong to
    an `Objective`. Correct the attribute, or move the step to a subclass named by `objective_type`."""
    require(loss.predicts in _PREDICTIONS, f"predicts is {loss.predicts!r}, not one of {list(_PREDICTIONS)}.")
    require(
        set(loss.roles) <= _ROLES, f"roles holds {set(loss.roles)}, but a batch has only {sorted(_ROLES)}."
    )
    outputs, locations = loss.n_outputs(d), loss.n_locations(d)
    require(
        0 <= locations <= outputs and locations % d == 0 and outputs > 0,
        f"n_locations is {locations}. It must be a multiple of d, and at most n_outputs, which is {outputs}.",
    )
    steps = [name for name in _STEPS if inspect.isfunction(getattr(type(loss), name, None))]
    require(not steps, f"The loss defines {steps}, which training never calls.")


def _shapes(loss: Loss, d: int) -> None:
    """With reduction="none", n rows must give values of shape (n, d) or (n,), each from its own row alone.
    Let `pointwise` return them unreduced, and let `n_outputs` count the columns that it reads. If `forward`
    takes other arguments, override `example_call`."""
    if loss.example_call(_batch(loss, d)["y"]) is None:
        return
    for n in sorted({1, d, 6}, reverse=True):
        call = _example(loss, d, n)
        values = _value(loss, call, "none")
        require(values.shape in (call.target.shape, (n,)), f"{n} rows gave the shape {tuple(values.shape)}.")
        alone = torch.cat([_value(loss, _rows(call, [row]), "none") for row in range(n)])
        _require_close(values, alone, "A row's value in a batch, against its value alone")


def _reductions(loss: Loss, d: int) -> None:
    """The reductions "mean" and "sum" must be those of the values of "none". Define `pointwise` and keep the
    inherited `forward`, or end yours with `self.reduce(values, mask, weights)`."""
    call = _example(loss, d)
    values = _value(loss, call, "none")
    _require_close(_value(loss, call, "mean"), values.mean(), "The mean")
    _require_close(_value(loss, call, "sum"), values.sum(), "The sum")


def _masks(loss: Loss, d: int) -> None:
    """A masked target may be NaN, and must reach neither the value nor the gradient. In your own `forward`,
    use `self.admit(target, mask)` as the target and end with `self.reduce(values, mask, weights)`."""
    call, kept = _example(loss, d), torch.tensor([True, False, True, True, False, True])
    mask = kept[:, None].expand_as(call.target)
    missing = Call(call.y_pred, call.target.where(mask, torch.nan), call.extras)
    masked, dropped = _value(loss, missing, mask=mask), _value(loss, _rows(call, kept))
    _require_close(masked, dropped, "The value with masked rows, against that without them")
    _require_close(_gradient(masked, call.y_pred), _gradient(dropped, call.y_pred), "The masked gradient")
    require(not _value(loss, missing, "none", mask=mask)[~kept].any(), "A masked entry's value is not 0.")
    require(_value(loss, call, mask=torch.zeros_like(mask)) == 0, "With every row masked, it is not 0.")


def _weights(loss: Loss, d: int) -> None:
    """The mean must be Σ w ℓ / Σ w, so that a row of weight 2 counts as two rows. In your own `forward`, end
    with `self.reduce(values, mask, weights)`."""
    # With as many rows as targets, weights could be taken for those of the targets.
    for n in (6, d):
        call, counts = _example(loss, d, n), (2 + torch.arange(n)) % 4
        repeated = _rows(call, torch.arange(n).repeat_interleave(counts))
        _require_close(_value(loss, call, weights=counts / 7), _value(loss, repeated), "The weighted mean")


def _finite_gradients(loss: Loss, d: int) -> None:
    """Values and gradients must be finite, or one step spoils the network. Clamp what is exponentiated, and
    keep roots, logarithms and quotients away from 0."""
    call = _example(loss, d, ROWS)
    cases = {
        "random outputs": call.y_pred,
        f"outputs of ±{LARGE_OUTPUT:g}": LARGE_OUTPUT * call.y_pred.sign(),
    }
    if call.y_pred.shape == call.target.shape:
        cases["outputs equal to the targets"] = call.target
    for name, outputs in cases.items():
        y_pred = outputs.detach().requires_grad_()
        value = _value(loss, Call(y_pred, call.target, call.extras))
        require(value.isfinite(), f"At {name} the value is {value.item()}.")
        require(_gradient(value, y_pred).isfinite().all(), f"At {name} the gradient is not finite.")


def _gradients(loss: Loss, d: int) -> None:
    """The gradient must match finite differences, in float64. Look for `detach`, `item` or NumPy between the
    outputs and the value. If a term is detached by design, declare `exact_gradient = False`."""
    if not loss.exact_gradient:
        return
    call, step = _example(loss, d), 1e-6
    extras = {name: each.double() if each.is_floating_point() else each for name, each in call.extras.items()}
    y_pred, target, loss = call.y_pred.double(), call.target.double(), loss.double()
    gradient = _gradient(_value(loss, Call(y_pred, target, extras), "sum"), y_pred)
    for direction in torch.randn(3, *y_pred.shape, dtype=torch.float64):
        ahead, behind = (
            _value(loss, Call(y_pred + sign * step * direction, target, extras), "sum") for sign in (1, -1)
        )
        _require_close((gradient * direction).sum(), (ahead - behind) / (2 * step), "A derivative", 1e-3)


def _half_precision(loss: Loss, d: int) -> None:
    """Half-precision outputs must give the float32 loss of the same numbers, under autocast too. `Loss`
    promotes them, so do not override `__call__`, cast to half precision, or enable autocast."""
    call = _example(loss, d)
    for dtype in (torch.bfloat16, torch.float16):
        half = call.y_pred.to(dtype)
        with torch.autocast("cpu", dtype):
            found = _value(loss, Call(half, call.target, call.extras))
        require(found.element_size() >= 4, f"Outputs in {dtype} gave a value in {found.dtype}.")
        expected = _value(loss, Call(half.float(), call.target, call.extras))
        _require_close(found, expected, f"The value in {dtype}", 1e-6)


def _minimum(loss: Loss, d: int) -> None:
    """A point loss must be least where its prediction equals the target. Check its sign. If its outputs are
    not in the target's units, as logarithms are not, override `predict` to convert them."""
    call = _example(loss, d)
    if loss.predicts != "point" or call.y_pred.shape != call.target.shape:
        return
    predicted = loss.prediction(call.target)
    right, *wrong = (_value(loss, Call(call.target + shift, predicted, call.extras)) for shift in (0, -1, 1))
    require(right <= min(wrong), f"A perfect prediction costs {right:.4g}, and a wrong one {min(wrong):.4g}.")


def _linear(x: Tensor, slopes: Tensor, intercepts: Tensor) -> Tensor:
    return nn.functional.pad(x @ slopes, (0, intercepts.shape[-1] - slopes.shape[-1])) + intercepts


def _started(loss: Loss, batch: Batch, shift: float = 0.0) -> "partial[Tensor]":
    """Start the loss, and return its linear model as a network whose members differ a little."""
    objective, members = Objective.of(loss), max(2, loss.members or 1)
    slopes, intercepts = objective.start(objective.screen(batch))
    offsets = shift + 0.1 * torch.arange(members).view(-1, 1, 1)
    return partial(_linear, slopes=slopes.detach().clone(), intercepts=intercepts.detach() + offsets)


def _outputs(loss: Loss, network: Network, batch: Batch) -> Tensor:
    return Objective.of(loss).outputs(network, batch).detach()


def _row_losses(loss: Loss, outputs: Tensor, batch: Batch) -> Tensor:
    """The training and the validation losses, (2, members, n)."""
    objective, shape = Objective.of(loss), (len(outputs), len(batch["y"]))
    both = [objective.training_loss(outputs, batch), objective.validation_loss(outputs, batch)]
    for values in both:
        require(values.shape == shape, f"The objective gave the shape {tuple(values.shape)}, not {shape}.")
    return torch.stack(both)


def _predicted(loss: Loss, network: Network, batch: Batch) -> Tensor:
    """Numbers that pin down the prediction for some rows, whose targets the loss does not see."""
    inputs: Batch = {name: batch[name][:4] for name in ("x", "exposure", "x_error") if name in batch}
    with torch.no_grad():
        prediction = loss.predict(_outputs(loss, network, inputs))
        if isinstance(prediction, Law):
            return prediction.log_prob(batch["y"][:4])
        return (prediction.value if isinstance(prediction, Point) else prediction.values) * prediction.scale


def _start(loss: Loss, d: int) -> None:
    """`start` must return finite slopes (p, n_locations) and intercepts (n_outputs,), also where x is one
    column of zeros, as it is for a user's own network. Mend it in the loss's `objective_type`, or pass
    train=False if the loss is not meant to be a method."""
    batch, objective = _batch(loss, d), Objective.of(loss)
    for rows in [batch] if "x_error" in loss.roles else [batch, batch | {"x": torch.zeros(ROWS, 1)}]:
        slopes, intercepts = objective.start(objective.screen(rows))
        found = tuple(slopes.shape), tuple(intercepts.shape)
        expected = (rows["x"].shape[1], loss.n_locations(d)), (loss.n_outputs(d),)
        require(found == expected, f"The shapes are {found}, not {expected}.")
        require(slopes.isfinite().all() and intercepts.isfinite().all(), "The start is not finite.")


def _inputs(loss: Loss, d: int) -> None:
    """Unless the loss reads `x_error`, its objective must pass `batch["x"]` to the network untouched, since
    it may hold images or tokens. After `start`, use the outputs in its place."""
    if "x_error" in loss.roles:
        return
    batch = _batch(loss, d) | {"x": torch.zeros(ROWS, 1)}
    constant, received = _started(loss, batch)(batch["x"]), []
    features = constant + 0.1 * torch.randn_like(constant)

    def network(x: Tensor) -> Tensor:
        received.append(x)
        return features

    for x in (torch.randn(ROWS, 2, 4, 4), torch.randint(100, (ROWS, 5))):
        rows = batch | {"x": x}
        received.clear()
        outputs = _outputs(loss, network, rows)
        require(bool(received) and all(each is x for each in received), "The network got another tensor.")
        require(_row_losses(loss, outputs, rows).isfinite().all(), "The losses are not finite.")
        Objective.of(loss).finish(outputs, rows)


def _training(loss: Loss, d: int) -> None:
    """The objective must give finite losses of shape (members, n), which gradient steps lower. `pointwise`
    gets tensors with a first axis of members, so index them from the end, as in `y_pred[..., :d]`."""
    batch, objective = _batch(loss, d), Objective.of(loss)
    network = _started(loss, batch, shift=0.3)
    weights = [each.requires_grad_() for each in network.keywords.values()]
    optimizer = torch.optim.Adam(weights, lr=0.02)
    optimizer.add_param_group({"params": list(loss.parameters()), "lr": 0.001})
    before = _row_losses(loss, _outputs(loss, network, batch), batch)
    require(before.isfinite().all(), "The losses are not finite at the start.")
    for _ in range(TRAINING_STEPS):
        optimizer.zero_grad()
        objective.training_loss(objective.outputs(network, batch), batch).mean().backward()
        optimizer.step()
    first, last = before[0].mean(), _row_losses(loss, _outputs(loss, network, batch), batch)[0].mean()
    require(last < first, f"From a poor start, training took the loss from {first:.4g} to {last:.4g}.")


def _finish(loss: Loss, d: int) -> None:
    """`finish` runs at checkpoints too, so it must change neither the training nor the validation loss, nor
    depend on an earlier call. Assign its results afresh, to buffers that only prediction reads."""
    batch = _batch(loss, d)
    network = _started(loss, batch)
    outputs, once = _outputs(loss, network, batch), deepcopy(loss)
    before = _row_losses(loss, outputs, batch)
    for each in (_outputs(loss, lambda x: network(x) + 0.5, batch), outputs):
        Objective.of(loss).finish(each, batch)
        after = _row_losses(loss, _outputs(loss, network, batch), batch)
        _require_close(after, before, "A row's loss after `finish`", 1e-6)
    Objective.of(once).finish(outputs, batch)
    for name, value in once.state_dict().items():
        _require_close(loss.state_dict()[name], value, f"{name} after a second `finish`", 1e-6)


def _prediction(loss: Loss, d: int) -> None:
    """`predict` must return what `predicts` declares, for n rows and d targets: a `Point`, `Quantiles`, or a
    `Law` with finite quantiles. Correct `predicts` or `predict`. A `Likelihood`'s family needs `cdf`."""
    batch = _batch(loss, d)
    network = _started(loss, batch)
    outputs = _outputs(loss, network, batch)
    Objective.of(loss).finish(outputs, batch)
    require(_predicted(loss, network, batch).isfinite().all(), "The prediction is not finite.")
    with torch.no_grad():
        outputs, expected = outputs[:, :4], _PREDICTIONS[loss.predicts]
        pooled, members = loss.predict(outputs), loss.predict_members(outputs)
        require(len(members) == len(outputs), f"{len(outputs)} members made {len(members)} predictions.")
        for each in (pooled, *members):
            found = f"predicts is {loss.predicts!r}, but the prediction is a {type(each).__name__}."
            require(isinstance(each, expected), found)
        if loss.predicts == "region":
            point = loss.region(pooled.point()).sample(1)[0]  # type: ignore[operator]
        else:
            point = pooled.point("median")
    require(point.shape == (4, d), f"The prediction for 4 rows has the shape {tuple(point.shape)}.")
    require(point.isfinite().all(), "The prediction's median is not finite.")


def _likelihood(loss: Loss, d: int) -> None:
    """The validation loss must be -log p(y) under the predicted distribution, up to a term in y alone. Keep
    the `pointwise` of `Likelihood`. To train on something else, let `validation_loss` be the likelihood."""
    if loss.predicts != "distribution" or loss.contrastive:
        return
    batch = _batch(loss, d)
    network = _started(loss, batch)
    exact = {
        name: value for name, value in batch.items() if name not in ("x_error", "lower", "upper", "entry")
    }
    losses, likelihoods = [], []
    for outputs in (_outputs(loss, network, exact), _outputs(loss, lambda x: network(x) + 0.3, exact)):
        members = (each for each in loss.predict_members(outputs) if isinstance(each, Law))
        losses.append(_row_losses(loss, outputs, exact)[1])
        likelihoods.append(torch.stack([-each.log_prob(exact["y"]) for each in members]))
    what = "The change in a row's loss between two outputs, against that in -log p(y)"
    _require_close(losses[1] - losses[0], likelihoods[1] - likelihoods[0], what, 1e-3)


def _state_dict(loss: Loss, d: int) -> None:
    """A fresh loss must score and predict the same once it has loaded the state dict of a fitted one. Keep
    what `start` and `finish` fit in tensors registered by `register_buffer`, which may change shape."""
    batch, fresh, file = _batch(loss, d), deepcopy(loss), io.BytesIO()
    network = _started(loss, batch)
    Objective.of(loss).finish(_outputs(loss, network, batch), batch)
    torch.save(loss.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    found, expected = (_row_losses(each, _outputs(each, network, batch), batch) for each in (fresh, loss))
    _require_close(found, expected, "A row's loss after loading", 1e-6)
    _require_close(
        _predicted(fresh, network, batch), _predicted(loss, network, batch), "The prediction", 1e-6
    )
