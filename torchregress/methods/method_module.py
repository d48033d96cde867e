"""Any method as a LightningModule, for a Trainer of the user's own."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from torchregress._utils.batches import Batch, complete, size
from torchregress._utils.errors import InputError
from torchregress._utils.internals import attached_trainer
from torchregress._utils.layers import as_json_tensor, from_json_tensor
from torchregress._utils.precision import full_precision, has_float64, portable_module
from torchregress.callbacks import ConformalCalibration
from torchregress.data.loaders import as_batch
from torchregress.data.splits import weighted
from torchregress.distributions import Law
from torchregress.methods import devices
from torchregress.methods.building import build_method, compose_with
from torchregress.methods.effort import budget
from torchregress.methods.fitting import reproducible
from torchregress.methods.method_calibration import MethodCalibration, weights_digest
from torchregress.methods.module import ADAMW, RegressionModule, Scheduler
from torchregress.methods.network import OWN_LEARNING_RATE, settled
from torchregress.methods.setup import Setup
from torchregress.model import Method, Model
from torchregress.model.checks import check_roles, check_targets
from torchregress.model.embedding import Embedding
from torchregress.model.storage import FORMAT_VERSION, rebuild, save_model
from torchregress.regions import Region

_TRAINER_OPTIONS = ("trainer", "effort", "dataset", "output_dir", "resume", "suite", "objective")
_OWN_PARTS = ("backbone", "loss", "calibrator")


class MethodModule(RegressionModule):
    """A method on a backbone of your own, which scales its targets and calibrates itself.

    When a fit begins it reads a sample of the training rows, to scale the targets, choose K and add its
    output layer. Its callback then keeps it calibrated: in every checkpoint, and after `fit`. Batches are
    pairs (x, y), or dicts as `data.loaders.as_batch` describes. Every result is in the targets' own units.

    It logs `train_loss` and `val_loss`, which are on the scaled targets, and `val_mse`. Once calibrated,
    `validate` and `test` also log `coverage`, `log_volume`, `interval_coverage` and `interval_width`.
    `predict_step` gives a dict of `prediction`, `lower` and `upper`.

    Args:
        method: A name from `torchregress --help`.
        backbone: A network from inputs to features (n, h), which is trained in place, or a class or function
            that makes one for each member. By default, our perceptron on the flattened inputs.
        n_targets: The number of targets, if it is to be checked.
        coverage: The proportion of new targets that regions and intervals hold.
        options: The command line's dotted keys, such as {"method.members": 3, "backbone.frozen": True}.
        loss, calibrator: Parts of your own, in place of the method's.
        calibration_dataloader: Rows used for nothing else, unless the data module has a hook of this name.
        optimizer, scheduler: As for `RegressionModule`.

    Attributes:
        model: The `Model`, once a fit has begun or a checkpoint is loaded.

    Examples:
        >>> x = torch.randn(3, 200, 4)
        >>> batches = [[(each, each.sum(1) + torch.randn(200))] for each in x]
        >>> module = RegressionModule.from_method(
        ...     "gaussian", backbone=torch.nn.Linear(4, 8), calibration_dataloader=batches[1]
        ... )
        >>> quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        >>> loader = torch.utils.data.DataLoader(batches[0], batch_size=None)
        >>> Trainer(max_epochs=2, enable_model_summary=False, **quiet).fit(module, loader)
        >>> module.predict_interval(x[2])[0].shape
        torch.Size([200, 1])
    """

    _own: dict[str, Any]

    def __init__(
        self,
        method: str = "mdn",
        *,
        backbone: Any = None,
        n_targets: int | None = None,
        coverage: float = 0.9,
        options: Mapping[str, Any] | None = None,
        loss: Any = None,
        calibrator: Any = None,
        calibration_dataloader: Iterable | None = None,
        optimizer: Callable[..., torch.optim.Optimizer] | None = None,
        scheduler: Scheduler = "one_cycle",
    ) -> None:
        # The network's parts belong to `model`, and are read through properties.
        LightningModule.__init__(self)
        self.configure(optimizer or partial(ADAMW, lr=OWN_LEARNING_RATE, weight_decay=0), scheduler)
        for key in options or {}:
            if key.partition(".")[0] in _TRAINER_OPTIONS:
                raise InputError(
                    f"from_method would ignore the option {key!r}. Your Trainer and loaders decide that."
                )
        self.config = compose_with(
            {"method": method, "coverage": coverage} | dict(options or {}), backbone, loss, calibrator
        )
        self.method: Method = build_method(self.config)
        if self.method.linear:
            raise InputError(
                "backbone=linear is solved without a Trainer. Use Regressor, or another backbone."
            )
        self.n_targets = n_targets
        self.calibration = MethodCalibration(calibration_dataloader)
        self.model: Model | None = None
        self._calibrated_for = ""
        # Not submodules: `model` holds them, or copies of them.
        vars(self)["_own"] = dict(zip(_OWN_PARTS, (backbone, loss, calibrator), strict=True))

    @property
    def fitted(self) -> Model:
        """`model`, or an error if there is none yet."""
        if self.model is None:
            raise InputError("This module has no model yet. Fit it with a Trainer, or load a checkpoint.")
        return self.model

    @property
    def backbone(self) -> nn.Module:  # type: ignore[override]
        """From inputs to the loss's outputs, (members, n, outputs)."""
        return nn.Sequential(*filter(None, (self.fitted.embedding, self.fitted.backbone)))

    @property
    def head(self) -> nn.Module | None:  # type: ignore[override]
        return self.fitted.head

    @property
    def loss(self) -> Any:  # type: ignore[override]
        return self.fitted.loss

    @property
    def calibrated(self) -> bool:
        """Whether the model is finished and calibrated for the weights that it has now."""
        return self.model is not None and self._calibrated_for == weights_digest(
            self.model.state_dict(), self.model
        )

    def configure_callbacks(self) -> list[Callback]:
        # Lightning would drop the user's own callbacks of a base class, unless they come again from here.
        trainer = attached_trainer(self)
        others = [each for each in getattr(trainer, "callbacks", []) if type(each) is ConformalCalibration]
        return [*others, self.calibration]

    def configure_model(self) -> None:
        """Make the model from the training rows, unless it exists."""
        trainer = attached_trainer(self)
        if trainer is not None and trainer.state.fn == "fit":
            # Lightning makes its own device the default here, but loaders and the start work on the CPU.
            with torch.device("cpu"):
                self._start(trainer)

    def _start(self, trainer: Trainer) -> None:
        data = self.calibration.attach(trainer, self)
        if self.model is not None:
            return
        if self.n_targets not in (None, len(data.targets)):
            raise InputError(
                f"n_targets is {self.n_targets}, so y must have shape (n, {self.n_targets}), but it has "
                f"{len(data.targets)} columns."
            )
        with reproducible(self.method.seed, torch.get_num_threads()):
            setup = Setup(self.method, data, self._embedding(self.method))
            method = settled(setup.for_a_network(setup.method), budget(data.n_training).width)
            model = setup.start(method)
        if trainer.world_size > 1:
            # A loader that shares out its rows shows each process another sample.
            described, state = devices.from_first((model.description(), model.state_dict()))
            model = self._rebuilt(described, state, model.embedding)
            model.load_state_dict(state)
        self._adopt(model)

    def on_train_start(self) -> None:
        self.fitted.reset()
        self._calibrated_for = ""

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return super().training_step(self._scaled(self._rows(batch)), batch_idx)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate("test", batch)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:  # type: ignore[override]
        model, rows = self._predictor(), self._features(batch)
        with full_precision():
            ends = zip(("lower", "upper"), model.interval(rows), strict=True) if model.has_intervals else ()
            return {"prediction": model.point(rows), **dict(ends)}

    def prediction(self, x: Any) -> Any:
        """The members' pooled distribution, quantiles or point, for inputs or a batch."""
        with full_precision():
            return self._predictor().predict(self._features(x))

    def prediction_and_target(self, batch: Any) -> tuple[Any, Tensor]:
        return self.prediction(batch), self._rows(batch)["y"].to(self.fitted.scaler.centre)

    def predict(self, x: Any) -> Tensor:
        """The mean, or what the option `point` names: (n, d)."""
        with full_precision():
            return self._predictor().point(self._features(x))

    def predict_distribution(self, x: Any) -> Law:
        """The distribution, uncalibrated, with batch shape (n,) and event shape (d,)."""
        with full_precision():
            return self._predictor().distribution(self._features(x))

    def predict_interval(self, x: Any) -> tuple[Tensor, Tensor]:
        """The calibrated lower and upper ends, each (n, d). Several targets get a box that holds all."""
        with full_precision():
            return self._ready().interval(self._features(x))

    def predict_region(self, x: Any) -> Region:
        """The calibrated regions."""
        with full_precision():
            return self._ready().region(self._features(x))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's file, which `torchregress.load` opens without Lightning."""
        self._ready()
        save_model(self.fitted, path)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = "cpu", **arguments: Any) -> Self:  # type: ignore[override]
        """The module of a checkpoint, in evaluation mode. Nothing in the file is imported or run.

        Args:
            arguments: Those of the constructor, of which only your own backbone, loss or calibrator is
                needed.
        """
        if arguments.pop("weights_only", True) not in (True, None):
            raise InputError("This checkpoint needs no unpickling. Leave out weights_only.")
        state = torch.load(checkpoint_path, map_location="cpu", weights_only=True)["state_dict"]
        if "_extra_state" not in state:
            raise InputError(
                f"{checkpoint_path} is not from from_method. Give its backbone= and loss= again."
            )
        module = cls(**arguments)
        module.load_state_dict(state)
        return module.to(map_location or "cpu").eval()

    def get_extra_state(self) -> Tensor:
        described = None if self.model is None else self.model.description()
        return as_json_tensor(
            {"version": FORMAT_VERSION, "model": described, "calibrated_for": self._calibrated_for}
        )

    def set_extra_state(self, state: Tensor) -> None:
        self._calibrated_for = from_json_tensor(state)["calibrated_for"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The model's size was chosen from the data, so it is made to fit the state before that is loaded."""
        saved = from_json_tensor(state_dict[key]) if (key := f"{prefix}_extra_state") in state_dict else {}
        if saved.get("version", 0) > FORMAT_VERSION:
            raise InputError("This checkpoint is from a newer release. Upgrade torchregress to open it.")
        own = from_json_tensor(self.get_extra_state())["model"]
        if saved.get("model") not in (None, own):
            embedding = None if self.model is None else self.model.embedding
            self._adopt(self._rebuilt(saved["model"], state_dict, embedding).to(self.device))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _embedding(self, method: Method) -> Embedding | None:
        own = self._own["backbone"]
        return Embedding.of(method, own) if isinstance(own, nn.Module) else None

    def _rebuilt(
        self, described: dict[str, Any], state: Mapping[str, Tensor], embedding: Embedding | None
    ) -> Model:
        parts = {
            role: getattr(self.method, role).source for role in _OWN_PARTS if described["method"][role]["own"]
        }
        # A default of ours must not stand in for a part that the user has to give.
        parts = {role: part for role, part in parts.items() if getattr(self.method, role).state()["own"]}
        method = Method.from_state(described["method"], **parts)
        if embedding is None or method.members != self.method.members:
            embedding = self._embedding(method)
        return rebuild(described, state, embedding, **parts)

    def _adopt(self, model: Model) -> None:
        self.model, self.method = model.train(self.training), model.method

    def _predictor(self) -> Model:
        """The model, or on a device without float64, a copy on the CPU that takes the features."""
        if has_float64(self.fitted.device):
            return self.fitted
        light = copy.copy(self.fitted)
        vars(light)["_modules"] = {name: part for name, part in light.named_children() if name != "embedding"}
        vars(light)["embedding"] = None
        return portable_module(light)

    def _ready(self) -> Model:
        if self.fitted.method.calibrate and not self.fitted.calibrated:
            raise InputError("This module is not calibrated yet. Finish a fit, or load a full checkpoint.")
        return self._predictor()

    def _rows(self, batch: Any) -> Batch:
        return as_batch(batch, len(self.fitted.targets))

    def _features(self, batch: Any) -> Batch:
        rows = as_batch(
            batch if isinstance(batch, Tensor | Mapping | list | tuple) else torch.as_tensor(batch),
            labelled=False,
        )
        return self.fitted.embed(rows)

    def _scaled(self, rows: Batch) -> Batch:
        model = self.fitted
        check_roles(model.method, model.loss, rows)
        check_targets(model.method, model.loss, rows, model.targets)
        scaled = weighted(model.scale(rows), torch.ones(size(rows), 1, dtype=torch.bool))
        scaled["member_weight"] /= scaled["member_weight"].mean().clamp(min=1e-30)
        return {name: value.to(self.device) for name, value in scaled.items()}

    def _evaluate(self, stage: str, batch: Any) -> None:
        model, rows = self.fitted, self._rows(batch)
        loss = self.row_losses(self._scaled(rows), "validation_loss").mean()
        self.log(f"{stage}_loss", loss.float(), batch_size=size(rows), sync_dist=True)
        # Every process must log the same names, so a batch without a complete row logs figures of no weight.
        whole = complete(rows)
        scored = whole if size(whole) else rows | {"y": rows["y"].nan_to_num(1)}
        with full_precision():
            figures = _figures(self._predictor(), model.embed(scored), self.trainer.state.fn != "fit")
        logged = {f"{stage}_{name}": value.float().to(self.device) for name, value in figures.items()}
        self.log_dict(logged, batch_size=size(whole), sync_dist=True)


def _figures(model: Model, rows: Batch, calibrated: bool) -> dict[str, Tensor]:
    """Means over a batch. Censored rows have no error or coverage to count."""
    y, prediction = rows["y"].to(model.scaler.centre), model.predict(rows)
    if "lower" in rows or (not calibrated and getattr(prediction, "costly", False)):
        return {}
    figures = {"mse": (model.limits.point(prediction.point(model.method.point)) - y).square().mean()}
    if calibrated and model.calibrated:
        region, (lower, upper) = model.region(rows), model.interval(rows)
        figures |= {"coverage": region.contains(y).double().mean(), "log_volume": region.log_volume().mean()}
        figures["interval_coverage"] = ((lower <= y) & (y <= upper)).all(1).double().mean()
        figures["interval_width"] = (upper - lower).mean()
    return figures
