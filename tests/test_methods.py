"""Every method config is held to the same laws. A new config is found by itself."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.distributions import constraints

from torchregress._utils.configs import choices
from torchregress._utils.errors import InputError
from torchregress.distributions import Law
from torchregress.losses import Loss
from torchregress.methods import fit
from torchregress.methods.building import build_method
from torchregress.methods.config import compose
from torchregress.metrics import coverage_range
from torchregress.model.storage import load_model, save_model
from torchregress.tables import Rows

pytestmark = pytest.mark.parametrize("method", choices("method"))


@cache
def loss_of(method) -> Loss:
    return build_method(compose({"method": method})).build_loss(3, 1)


def draw(method, n, seed, d=1):
    """Rows in the method's support with the roles that it reads, noise far from 1, and a constant feature."""
    rng, loss = np.random.default_rng(seed), loss_of(method)
    X = np.column_stack([rng.normal(size=(n, 2)), np.ones(n)])
    y = 40 * np.exp(0.3 * X[:, :d] + 0.15 * rng.normal(size=(n, d)))
    roles = {
        "exposure": rng.uniform(0.9, 1.1, n),
        "propensity": rng.uniform(0.3, 1, n),
        "x_error": rng.uniform(0.05, 0.2, X.shape) * [1, 1, 0],
    }
    y = rng.poisson(y) if loss.support.is_discrete else y
    return Rows.from_arrays(X, y, **{role: value for role, value in roles.items() if role in loss.roles})


def train(method, rows, members=1, epochs=0):
    options = {"method": method, "method.members": members, "trainer.max_epochs": epochs}
    return fit(compose(options | {"trainer.test_fraction": 0, "trainer.progress": False}), rows).model


@cache
def ensemble(method):
    return train(method, draw(method, 120, 0), members=2, epochs=2)


@cache
def single(method):
    return train(method, draw(method, 120, 0))


def answers(model, rows):
    region = model.region(rows)
    return torch.cat([model.point(rows), *model.interval(rows), *region.bounds()], 1)


def test_a_new_calibration_covers_and_survives_saving(method, tmp_path):
    model = copy.deepcopy(ensemble(method))
    # A loss with a network of its own is slow to predict.
    n = 150 if list(model.loss.children()) and list(model.loss.parameters()) else 500
    test = draw(method, n, 2)
    before = model.point(test[:5])
    model.calibrate(draw(method, n, 1), coverage=0.7)
    (lower, upper), y = model.interval(test), torch.tensor(test.y)
    least, most = coverage_range(n, n, 0.7)
    # Whole numbers tie, which can only add coverage.
    most += 0.05 * loss_of(method).support.is_discrete
    assert least <= model.region(test).contains(y).double().mean() <= most
    assert least <= ((lower <= y) & (y <= upper)).double().mean() <= most
    assert torch.equal(model.point(test[:5]), before)

    save_model(model, tmp_path / "model.pt")
    loaded = load_model(tmp_path / "model.pt")
    assert loaded.coverage == 0.7
    assert torch.equal(answers(loaded, test[:5]), answers(model, test[:5]))


def test_two_targets_have_the_promised_shapes(method):
    model, rows = train(method, draw(method, 120, 0, d=2)), draw(method, 2, 1, d=2)
    region, (lower, upper) = model.region(rows), model.interval(rows)
    assert model.point(rows).shape == lower.shape == upper.shape == (2, 2)
    assert (lower < upper).all() and region.log_volume().isfinite().all()
    draws = region.sample(3)
    assert draws.shape == (3, 2, 2) and region.contains(draws).all()
    assert loss_of(method).support is constraints.real or (lower >= 0).all()


def test_rows_do_not_depend_on_their_batch_or_on_their_targets(method):
    model, rows, state = ensemble(method), draw(method, 6, 3), torch.get_rng_state()
    together = answers(model, rows)
    assert together.isfinite().all() and not together.requires_grad
    for some in (np.array([4, 0, 2]), np.array([5])):
        torch.testing.assert_close(
            answers(model, replace(rows[some], y=None)), together[some], rtol=1e-3, atol=0
        )
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 1e9), (1e-6, 0)])
def test_results_follow_the_units(method, scale, shift):
    support, rows, new = loss_of(method).support, draw(method, 120, 0), draw(method, 4, 3)
    if support.is_discrete:
        with pytest.raises(InputError, match=r"'y0' is .* in row 1, but .* whole numbers"):
            train(method, replace(rows, y=scale * rows.y + 0.5))
        return
    shift *= support is constraints.real
    moved = train(method, replace(rows, y=scale * rows.y + shift))
    torch.testing.assert_close(
        (answers(moved, new) - shift) / scale, answers(single(method), new), rtol=0.02, atol=0
    )


def test_variance_is_aleatoric_plus_epistemic(method):
    model, rows = copy.deepcopy(ensemble(method)), draw(method, 4, 3)
    model.backbone.intercepts[0, :, : model.loss.n_locations(1)] += 0.5
    aleatoric, epistemic = model.uncertainty(rows)
    members = model.loss.predict_members(model.outputs(model.inputs(rows)))
    first, second = (member.transformed(model.scaler).point() for member in members)
    assert (epistemic > 0).all()
    # Members that are pooled by their scores, rather than mixed, give a narrower law than their sum.
    torch.testing.assert_close(epistemic, (first - second) ** 2 / 4, rtol=0.5, atol=0)
    if model.loss.predicts == "distribution":
        draws = model.law(rows).sample((2000,))
        torch.testing.assert_close(draws.var(0), aleatoric + epistemic, rtol=0.3, atol=0)
    else:
        assert aleatoric.isnan().all()
        with pytest.raises(InputError, match="no distribution"):
            model.law(rows)


def test_one_member_is_the_whole_ensemble(method):
    model, rows = single(method), draw(method, 4, 3)
    aleatoric, epistemic = model.uncertainty(rows)
    assert (epistemic == 0).all()
    if isinstance(law := model.predict(rows), Law):
        torch.testing.assert_close(aleatoric, law.variance)
    if not list(model.loss.parameters()):
        outputs = model.outputs(model.inputs(rows))
        once, thrice = (model.loss.predict(outputs.expand(count, -1, -1)) for count in (1, 3))
        torch.testing.assert_close(thrice.point(), once.point())


def test_a_law_has_mass_one_and_its_mean_in_the_users_units(method):
    model, rows = ensemble(method), draw(method, 1, 3)
    if not isinstance(law := model.predict(rows), Law):
        with pytest.raises(InputError, match="no distribution"):
            model.survival(rows, [1.0])
        return
    step = 1.0 if law.discrete else 0.25
    grid = torch.arange(-150, 400, step, dtype=torch.float64)
    mass = law.log_prob(grid[:, None, None]).exp()[:, 0] * step
    assert mass.sum().item() == pytest.approx(1, abs=0.02)
    assert (mass @ grid / mass.sum()).item() == pytest.approx(law.mean.item(), rel=0.02)
    assert model.survival(rows, [40.0]).item() == pytest.approx(mass[grid > 40].sum().item(), abs=0.03)


def test_a_constant_target_is_refused(method):
    rows = draw(method, 120, 0)
    with pytest.raises(InputError, match="'y0' is the same in all training rows"):
        train(method, replace(rows, y=0 * rows.y + 3))


def test_roles_are_neither_ignored_nor_forgotten(method):
    rows, read = draw(method, 120, 0), loss_of(method).roles
    unread = "propensity" if "exposure" in read else "exposure"
    with pytest.raises(InputError, match=f"would ignore the {unread}"):
        train(method, replace(rows, extras=rows.extras | {unread: np.ones(120)}))
    for role in read & {"exposure", "x_error"}:
        with pytest.raises(InputError, match=f"trained with {role}"):
            single(method).point(Rows(rows.features))
