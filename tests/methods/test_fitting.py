import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from torchregress import Regressor
from torchregress._utils.errors import InputError
from torchregress.methods import RegressionModule

X = np.random.default_rng(0).uniform(-2, 2, (300, 2))
y = X[:, 0] ** 2 + 0.1 * np.random.default_rng(1).normal(size=300)


def fitted(seed=0, **options):
    quick = {"trainer.max_epochs": 2, "method.members": 1}
    return Regressor("gaussian", random_state=seed, options=quick | options).fit(X, y)


def test_a_fit_leaves_no_trace(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("A signal handler was set."))
    state = torch.get_rng_state()
    fitted()
    assert torch.get_rng_state().equal(state)
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


def test_fits_in_threads_equal_fits_in_turn():
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(fitted, range(2)))
    for seed, model in enumerate(together):
        np.testing.assert_array_equal(model.predict(X), fitted(seed).predict(X))


def test_ctrl_c_reaches_the_caller_and_still_works_afterwards(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(RegressionModule, "training_step", interrupt)
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        fitted()
    assert signal.getsignal(signal.SIGINT) is before


def test_a_slurm_allocation_is_not_taken_for_ranks(monkeypatch):
    alone = fitted().predict(X)
    for name, value in {"NTASKS": "4", "PROCID": "3", "LOCALID": "3", "JOB_NAME": "fit"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    np.testing.assert_array_equal(fitted().predict(X), alone)


def test_ddp_without_its_processes_is_refused():
    with pytest.raises(InputError, match="init_process_group"):
        fitted(trainer="ddp")
