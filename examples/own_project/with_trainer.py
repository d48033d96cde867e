"""A method as a LightningModule, under a Trainer of your own. It brings its calibration callback."""

from lightning.pytorch import Trainer, seed_everything
from spots import CNN, Spots

from torchregress.methods import MethodModule, RegressionModule


def fit(method: str = "sls") -> MethodModule:
    seed_everything(0)
    module = RegressionModule.from_method(method, backbone=CNN(), n_targets=2, coverage=0.9)
    trainer = Trainer(max_epochs=20, accelerator="cpu")
    trainer.fit(module, Spots())
    trainer.test(module, Spots())
    return module


if __name__ == "__main__":
    fit().save("trainer.pt")
