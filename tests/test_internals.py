"""A failure here means that Lightning or Hydra changed private API: mend torchregress/_utils/internals.py."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pytest
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.version import _UNSPECIFIED_, VersionBase
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from torchregress._utils import internals
from torchregress._utils.errors import InputError

CONFIGS = str(Path(__file__).parents[1] / "configs")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Probe(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def configure_model(self):
        self.loaders = [internals.loader_of(self.trainer, split) for split in ("train", "val")]

    def on_after_batch_transfer(self, batch, index):
        return batch + 1

    def training_step(self, batch):
        self.handler = signal.getsignal(signal.SIGTERM)
        return self.layer(batch).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class TrainingOnly(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.zeros(6, 1), 3)


def trainer():
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    return Trainer(max_epochs=1, accelerator="cpu", logger=False, **quiet)


def test_lightning_gives_its_trainer_batches_and_checkpoint():
    module, own = Probe(), trainer()
    assert internals.attached_trainer(module) is None
    assert internals.transfer_batch(module, torch.zeros(1)).item() == 1
    internals.leave_signals_alone(own)
    own.fit(module, TrainingOnly())
    assert internals.attached_trainer(module) is own
    assert module.handler == signal.getsignal(signal.SIGTERM)
    assert internals.dump_checkpoint(own)["global_step"] == 2


def test_lightning_gives_its_loaders_before_training():
    assert internals.loader_of(trainer(), "train") is None
    module = Probe()
    trainer().fit(module, TrainingOnly())
    assert len(module.loaders[0]) == 2 and module.loaders[1] is None
    given = [DataLoader(torch.zeros(2, 1)), DataLoader(torch.zeros(3, 1))]
    trainer().fit(module, *given)
    assert module.loaders == given


def test_hydra_gives_its_parser_and_callbacks():
    assert internals.hydra_parser().parse_args(["-m", "a=1"]).overrides == ["a=1"]
    config = OmegaConf.create({"hydra": {"callbacks": {"a": {"_target_": "builtins.dict"}}}})
    assert internals.hydra_callbacks(config).callbacks == [{}]


@pytest.mark.parametrize(
    "overrides", [[], ["method=sls", "seed=3", "+trainer.extra=[1,2]", "output_dir=runs/${seed}", "~point"]]
)
def test_composing_agrees_with_hydra_and_leaves_its_application_alone(overrides):
    with hydra.initialize_config_dir(CONFIGS, version_base="1.3"):
        running = GlobalHydra.instance().hydra
        expected = OmegaConf.to_container(hydra.compose("train", overrides), resolve=False)
        with ThreadPoolExecutor(3) as pool:
            found = pool.map(lambda _: internals.compose_config([CONFIGS], "train", overrides), range(3))
        assert list(found) == [expected] * 3
        assert GlobalHydra.instance().hydra is running


def test_composing_prefers_the_first_folder_and_has_no_global_state(tmp_path, monkeypatch):
    monkeypatch.setattr(VersionBase.instance(), "version_base", _UNSPECIFIED_)
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    ConfigStore.instance().store("train", {"foreign": 1})
    (tmp_path / "backbone").mkdir()
    (tmp_path / "backbone/mlp.yaml").write_text("width: 7")
    config = internals.compose_config([str(tmp_path), CONFIGS], "train", [])
    assert config["backbone"] == {"width": 7} and "foreign" not in config
    assert VersionBase.instance().version_base is _UNSPECIFIED_


@pytest.mark.parametrize("override", ["method=nothing", "nothing=1", "seed=1,2", "seed=[", "method=3"])
def test_a_bad_override_is_an_input_error(override):
    with pytest.raises(InputError, match=r"\w"):
        internals.compose_config([CONFIGS], "train", [override])


def test_the_callbacks_use_no_private_api():
    for file in (Path(internals.__file__).parents[1] / "callbacks").glob("*.py"):
        assert not re.search(r"\b(trainer|module)\._[a-z]|hydra\._internal", file.read_text("utf-8")), file
