"""Any method as a LightningModule, with the callback that calibrates it, for a Trainer of the user's own."""

import copy
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor, nn

from torchregress._utils.batches import Batch, size
from torchregress._utils.errors import InputError
from torchregress._utils.internals import attached_trainer, loader_of, transfer_batch
from torchregress._utils.precision import full_precision, has_float64, portable_module
from torchregress.callbacks import ConformalCalibration
from torchregress.callbacks.checkpoints import digest
from torchregress.data.loaders import LoaderSplits, as_batch, has_loader
from torchregress.data.splits import weighted
from torchregress.distributions import Law
from torchregress.methods import devices
from torchregress.methods.building import build_method, compose_with
from torchregress.methods.finishing import finish
from torchregress.methods.fitting import OWN_LEARNING_RATE, budget, reproducible, settled
from torchregress.methods.module import ADAMW, RegressionModule, Scheduler
from torchregress.methods.setup import Setup
from torchregress.methods.training import Stages
from torchregress.model import Method, Model
from torchregress.model.checks import check_roles, check_targets
from torchregress.model.embedding import Embedding
from torchregress.model.storage import FORMAT_VERSION, rebuild, save_model
from torchregress.regions import Region

_TRAINER_OPTIONS = ("trainer", "dataset", "output_dir", "resume", "suite", "objective")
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
            return self._predictor().law(self._features(x))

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
        # As a tensor, since much code takes every entry of a state dict for one.
        described = None if self.model is None else self.model.description()
        return _as_tensor(
            {"version": FORMAT_VERSION, "model": described, "calibrated_for": self._calibrated_for}
        )

    def set_extra_state(self, state: Tensor) -> None:
        self._calibrated_for = _from_tensor(state)["calibrated_for"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The model's size was chosen from the data, so it is made to fit the state before that is loaded."""
        saved = _from_tensor(state_dict[key]) if (key := f"{prefix}_extra_state") in state_dict else {}
        if saved.get("version", 0) > FORMAT_VERSION:
            raise InputError("This checkpoint is from a newer release. Upgrade torchregress to open it.")
        own = _from_tensor(self.get_extra_state())["model"]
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
        figures = {"loss": self.row_losses(self._scaled(rows), "validation_loss").mean()}
        with full_precision():
            figures |= _figures(self._predictor(), model.embed(rows), self.trainer.state.fn != "fit")
        logged = {f"{stage}_{name}": value.float().to(self.device) for name, value in figures.items()}
        self.log_dict(logged, batch_size=size(rows), sync_dist=True)


class MethodCalibration(ConformalCalibration):
    """Keeps a `MethodModule` finished and calibrated, as `torchregress train` leaves its model.

    Each checkpoint gets the calibration of its own weights. SLS's window is trained only once training has
    ended, so earlier checkpoints have the mixture's own ellipsoids, calibrated.

    Args:
        dataloader: The calibration rows, unless the data module has a `calibration_dataloader`.
    """

    def __init__(self, dataloader: Iterable | None = None) -> None:
        self.dataloader, self.name = dataloader, "method"  # type: ignore[assignment]
        self.data: LoaderSplits | None = None
        self._last: tuple[tuple[str, bool], dict[str, Tensor]] | None = None

    def attach(self, trainer: Trainer, module: MethodModule) -> LoaderSplits:
        """Find the loaders of a fit. Nothing is carved from them."""
        calibration, datamodule = self.dataloader, trainer.datamodule  # type: ignore[attr-defined]
        if calibration is None and has_loader(datamodule, "calibration_dataloader"):
            calibration = datamodule.calibration_dataloader()
        if calibration is None and module.method.calibrate:
            raise InputError(
                "Calibration needs rows that training never sees. Give the data module a "
                "calibration_dataloader, or pass calibration_dataloader= to from_method. To do without "
                "regions, pass options={'calibration': 'none'}."
            )
        validation = loader_of(trainer, "val")
        if (
            isinstance(validation, list | tuple)
            and validation
            and isinstance(validation[0], torch.utils.data.DataLoader)
        ):
            validation = validation[0]
        loaders = {
            "training": loader_of(trainer, "train"),
            "validation": validation,
            "calibration": calibration,
        }
        self.data, self._last = (
            LoaderSplits(loaders, module.method.seed, partial(_as_in_a_step, module)),
            None,
        )
        return self.data

    def calibrate(self, module: Any) -> Any:
        """Finish and calibrate the module for its present weights. Under DDP, every process must call it."""
        module.fitted.load_state_dict(self._finished(module, module.fitted.state_dict(), final=True))
        module._calibrated_for = weights_digest(module.fitted.state_dict(), module.fitted)
        self.calibrator = module.fitted.region_calibrator
        return self.calibrator

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved, prefix = checkpoint["state_dict"], "model."
        state = {name.removeprefix(prefix): value for name, value in saved.items() if name.startswith(prefix)}
        extra, weights = _from_tensor(saved["_extra_state"]), weights_digest(state, pl_module.fitted)
        if extra["calibrated_for"] == weights or self.data is None:
            return
        last = trainer.max_epochs is not None and 0 < trainer.max_epochs <= trainer.current_epoch + 1
        final = (
            last or trainer.should_stop or trainer.state.finished or trainer.global_step == trainer.max_steps
        )
        try:
            state = self._finished(pl_module, state, final)
        except InputError as error:
            # Diverged weights must not prevent a save.
            warnings.warn(f"This checkpoint carries no calibration. {error}", stacklevel=1)
            return
        saved.update({prefix + name: value for name, value in state.items()})
        saved["_extra_state"] = _as_tensor(extra | {"calibrated_for": weights})

    def _follow(self, module: Any) -> None:
        if module.calibrated:
            self.calibrator = module.fitted.region_calibrator
        elif self.data is not None:
            self.calibrate(module)
        elif module.fitted.method.calibrate:
            raise InputError(
                "These weights have no calibration. Load a checkpoint that was not saved with "
                "save_weights_only, or fit the module."
            )

    def _finished(self, module: MethodModule, state: Mapping[str, Tensor], final: bool) -> dict[str, Tensor]:
        """The state after `finish`. The first process works it out on a copy, and sends it to the others."""
        key = weights_digest(state, module.fitted), final
        result: Any = None
        if devices.rank() == 0 and self._last is not None and self._last[0] == key:
            result = self._last[1]
        elif devices.rank() == 0:
            try:
                result = self._finish_copy(module, state, final)
            except InputError as error:
                result = error
        result = devices.from_first(result)
        if isinstance(result, InputError):
            raise result
        self._last = key, result
        return result

    def _finish_copy(
        self, module: MethodModule, state: Mapping[str, Tensor], final: bool
    ) -> dict[str, Tensor]:
        assert self.data is not None
        with reproducible(module.method.seed, torch.get_num_threads()), full_precision():
            model = copy.deepcopy(module.fitted).eval()
            model.load_state_dict(state)
            for name, part in model.named_children():
                if name != "embedding":
                    part.cpu()
            trainer = attached_trainer(module)
            if model.embedding is not None and trainer is not None:
                model.embedding.to(trainer.strategy.root_device)
            stages = Stages(replace(module.config.trainer, progress=False), module.method.seed)
            finish(model, self.data, stages if final else None)
        return {name: value.cpu() for name, value in model.state_dict().items()}

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the module, as weight averaging makes, needs neither the loaders nor a second state.
        return vars(self) | {"data": None, "_last": None}


def _as_in_a_step(module: LightningModule, batch: Any) -> Any:
    """A batch after the transfer hooks, which must not take it for one of training and augment it."""
    state = module.trainer.state
    stage, state.stage = state.stage, RunningStage.VALIDATING
    try:
        return transfer_batch(module, batch)
    finally:
        state.stage = stage


def weights_digest(state: Mapping[str, Tensor], model: Model) -> str:
    """Identifies what training changes in a state of the model: its parameters and its batch statistics."""
    names = {name for name, _ in model.named_parameters() if not name.startswith("window.")}
    return digest(
        {
            name: value
            for name, value in state.items()
            if name in names or name.startswith("embedding.networks.")
        }
    )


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


def _as_tensor(value: Any) -> Tensor:
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def _from_tensor(state: Tensor) -> Any:
    return json.loads(bytes(state.tolist()))
