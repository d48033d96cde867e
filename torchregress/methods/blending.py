"""Fitting a `Stack` to predictions that were made out of fold."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch, subsample
from torchregress.losses.objective import masked
from torchregress.methods.stopping import surely_lower
from torchregress.model import Model
from torchregress.model.stack import Stack

MOST_ROWS, STEPS = 5000, 30

LEAST_WEIGHT = 0.04
"""A learner with less than this in the blend is not worth its time in prediction."""

LEAST_GAIN = 0.01
"""In nats for each row and target. A blend that gains less loses as much by the noise of its own fit."""


def fit_stack(model: Model, rows: Batch, learners: Mapping[str, nn.Module]) -> Stack | None:
    """The stack of those learners that earn a weight, or None if the network is better by itself.

    Args:
        rows: Validation rows, with the learners' out-of-fold predictions `learned`, (n, learners, d), and
            what those were fitted to, `mean`, (n, d).
    """
    held_out = _HeldOut(model, subsample(rows, MOST_ROWS))
    stack = held_out.blended(learners)
    kept = stack.logits.softmax(0)[1:].amax(1) >= LEAST_WEIGHT
    if not kept.any() or held_out.gain < LEAST_GAIN:
        return None
    if not kept.all():
        held_out.rows = held_out.rows | {"learned": held_out.rows["learned"][:, kept]}
        stack = held_out.blended(
            {name: learners[name] for name, keep in zip(learners, kept, strict=True) if keep}
        )

    losses = held_out.adjust(stack, reweighting=0)
    if model.objective.is_mixture:
        other = copy.deepcopy(stack, {id(stack.learners): stack.learners})
        if surely_lower(others := held_out.adjust(other, reweighting=1), losses):
            stack, losses = other, others
    return None if surely_lower(held_out.row_losses(held_out.outputs), losses, 2) else stack


class _HeldOut:
    """The network's outputs on rows that some member held out, and the two steps that fit a stack to them."""

    def __init__(self, model: Model, rows: Batch) -> None:
        self.objective, self.loss, self.head, self.rows = model.objective, model.loss, model.head, rows
        with torch.no_grad():
            self.outputs = self.objective.narrowed(model.backbone(rows["x"]), model.limits.widest)
        # Each row counts once, however many members held it out.
        weights = rows["member_weight"].T
        weights = weights / (weights > 0).sum(0)
        self.n, self.weights = weights.shape[1], weights / weights.sum(0).mean()
        self.ends = torch.stack(rows["mean"].aminmax(dim=0))
        if self.loss.log_link:
            self.ends = torch.tensor([[-30.0], [30.0]]).expand_as(self.ends)
        elif model.masses is None:
            # Point masses are bounds, but other targets may go on beyond those that were seen.
            self.ends += self.ends.diff(dim=0) * torch.tensor([[-0.5], [0.5]])
        self.gain = 0.0
        self.own = self.objective.location(self.outputs, self.ends)

    def blended(self, learners: Mapping[str, nn.Module]) -> Stack:
        """Fit the weights: to make a mixture's mean accurate, and otherwise to minimise the loss.

        It also sets `gain`, by which the blend improves on the network.
        """
        stack = Stack(learners, self.own.shape[-1], self.outputs.shape[-1]).requires_grad_(False)
        stack.ends.copy_(self.ends)
        # A mixture's likelihood follows its sharpest modes, and would leave its mean to chance.
        by_squares = self.objective.is_mixture

        def blend() -> Tensor:
            return stack.blend(self.own, self.rows["learned"])[0]

        def misfit(locations: Tensor) -> Tensor:
            if by_squares:
                return self.n * self._error(locations).log().sum()
            return self._misfit(self.objective.relocated(self.outputs, locations, self.ends))

        if not self.loss.log_link:
            stack.error.copy_(self._error(self.own))
        _minimise(
            lambda: misfit(blend()), {stack.logits: 2.0, stack.offset: 0.02 if by_squares else 0.3}, 0.3
        )
        self.gain = (misfit(self.own) - misfit(blend())).item() / self.own[0].numel()
        if not self.loss.log_link:
            error = self._error(blend())
            stack.offset.mul_(stack.error / error)
            stack.error.copy_(error)
        spread, centre = torch.std_mean(self.objective.centred(self.outputs, self.own), (0, 1))
        stack.typical.copy_(torch.stack([centre, spread + 0.05]))
        return stack

    def adjust(self, stack: Stack, reweighting: float) -> Tensor:
        """Fit the rest by the method's own loss, and return each row's."""
        stack.reweighting.fill_(reweighting)
        priors = {stack.intercepts: 0.5, stack.stretch: 0.3, stack.slopes: 0.1, stack.gate: 0.3}
        for each in priors:
            each.zero_()

        def outputs() -> Tensor:
            return stack(self.outputs, self.rows["learned"], self.objective)

        _minimise(lambda: self._misfit(outputs()), priors, 0.01)
        return self.row_losses(outputs())

    def row_losses(self, outputs: Tensor) -> Tensor:
        """(n,), from outputs that have yet to get any head or offset."""
        outputs = self.objective.outputs(lambda _: outputs, self.rows, self.head)
        return (self.weights * self.objective.validation_loss(outputs, self.rows)).sum(0)

    def _error(self, locations: Tensor) -> Tensor:
        weights = masked(self.weights[..., None], self.rows)
        squares = (weights * (locations - self.rows["mean"]).square()).sum((0, 1))
        return (squares / weights.sum((0, 1)).clamp(min=1e-30) + 1e-12).sqrt()

    def _misfit(self, outputs: Tensor) -> Tensor:
        """The loss on the scale of a negative log-likelihood, against which priors can be weighed."""
        total = self.row_losses(outputs).sum()
        return total if self.loss.predicts == "distribution" else self.n * total.clamp(min=1e-30).log()


def _minimise(misfit: Callable[[], Tensor], priors: Mapping[nn.Parameter, float], first_step: float) -> None:
    """Minimise a negative log-likelihood over parameters with centred normal priors of these spreads.

    Their curvatures differ by many orders of magnitude, so each gets a step size of its own.
    """
    parameters = [each.requires_grad_() for each in priors]
    optimizer = torch.optim.Rprop(parameters, lr=first_step, etas=(0.5, 1.4), step_sizes=(1e-7, 1))
    least, best = torch.inf, [each.detach().clone() for each in parameters]
    for _ in range(STEPS):
        optimizer.zero_grad()
        total = misfit() + sum((each / spread).square().sum() / 2 for each, spread in priors.items())
        if not total.isfinite():
            break
        if total < least:
            least, best = total.item(), [each.detach().clone() for each in parameters]
        total.backward(inputs=parameters)
        optimizer.step()
    for each, value in zip(parameters, best, strict=True):
        each.requires_grad_(False).copy_(value).grad = None
