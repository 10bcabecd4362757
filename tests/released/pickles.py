"""Objects of the package, as a training script would save them whole.

`python pickles.py FILE` writes them with the package and the daemon that it finds. Each file in
pickles/ is named for the commit that wrote it. Add one when main becomes a release.
"""

import copy
import gzip
import io
import sys

import accelerate
import lightning
import torch
from torch import nn

import ema_sidecar as es
from ema_sidecar import compat
from ema_sidecar.integrations import accelerate as for_accelerate
from ema_sidecar.integrations import lightning as for_lightning
from ema_sidecar.integrations import transformers as for_transformers

EAGER = {"update_after_step": 1, "update_every": 1, "beta": 0.9}


class Net(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def forward(self, inputs, ema_output=0):
        return super().forward(inputs) + ema_output

    def bias(self):
        return self[0].bias


def _method(name):
    return lambda ema, model: getattr(ema, name)(model)


def _step(ema, model):
    ema.step(model.parameters())


def _update(ema, _):
    ema.update()


def _listed(ema):
    return ema.state_dict()["shadow_params"]


def _whole(ema):
    return ema.state_dict()


def _supplied(model):
    return compat.ema_pytorch.EMA(model, Net(), forward_method_names=("bias",), **EAGER)


def _replicated(model):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    ema = compat.timm.ModelEmaV3(nn.parallel.DistributedDataParallel(copy.deepcopy(model)), 0.9)
    torch.distributed.destroy_process_group()
    return ema


# How each drop-in is made, updated and read.
DROP_INS = {
    "diffusers": (lambda m: compat.diffusers.EMAModel(m.parameters(), model=m), _step, _listed),
    "dreambooth": (
        lambda m: compat.dreambooth.EMAModel(m, 0.9),
        _method("step"),
        lambda ema: ema.params,
    ),
    "ema_pytorch": (lambda m: compat.ema_pytorch.EMA(m, **EAGER), _update, _whole),
    "ema_pytorch, supplied": (_supplied, _update, lambda ema: [_whole(ema), ema.bias().data]),
    "karras": (lambda m: compat.ema_pytorch.KarrasEMA(m, 0.1, update_every=1), _update, _whole),
    "post-hoc": (
        lambda m: compat.ema_pytorch.PostHocEMA(
            m, sigma_rels=(0.05, 0.1), checkpoint_folder=".", update_every=1
        ),
        _update,
        _whole,
    ),
    "fme": (
        lambda m: compat.fme.EMATracker(m, 0.9),
        _method("__call__"),
        lambda ema: ema.get_state()["ema_params"],
    ),
    "swa_utils": (compat.swa_utils.AveragedModel, _method("update_parameters"), _whole),
    "textual_inversion": (
        lambda m: compat.textual_inversion.EMAModel(m.parameters()),
        _step,
        _listed,
    ),
    "timm": (
        lambda m: compat.timm.ModelEmaV3(m, 0.9),
        _method("update"),
        lambda ema: ema.module.state_dict(),
    ),
    "timm, replicated": (_replicated, _method("update"), _whole),
    # The first release has none of these.
    "ModelEma": (
        lambda m: compat.timm.ModelEma(m, 0.9),
        _method("update"),
        lambda ema: ema.ema.state_dict(),
    ),
    "ModelEmaV2": (lambda m: compat.timm.ModelEmaV2(m, 0.9), _method("update"), _whole),
    "EMAPytree": (
        lambda m: compat.ema_pytorch.EMAPytree(dict(m.named_parameters()), **EAGER),
        _update,
        lambda ema: ema.ema_pytree,
    ),
    "EMAModuleWrapper": (
        lambda m: compat.ema_pytorch.EMAModuleWrapper(m, ema_module_kwargs=["."], **EAGER),
        _update,
        lambda ema: ema(torch.eye(2)).data,
    ),
}


def go_on(kind, model, ema):
    """Returns the average after three more steps."""
    _, update, read = DROP_INS[kind]
    for _ in range(3):
        for parameter in model.parameters():
            parameter.data.add_(1)
        update(ema, model)
    return copy.deepcopy(read(ema))


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def training_step(self, *_):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def fit(model, callback):
    quiet = {"logger": False, "enable_checkpointing": False, "barebones": True}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, callbacks=[callback], **quiet)
    trainer.fit(model, torch.zeros(2, 1))


def integrations():
    """Each with its model, whose weights have come to -2, and their average to -1.25."""
    options = {"schedule": es.Constant(0.5), "if_exists": "replace"}
    fit(fitted := Lit(), callback := for_lightning.EMACallback(name="pickled", **options))
    model = Lit()
    optimizer = model.configure_optimizers()
    with for_accelerate.AcceleratedTracker(
        accelerate.Accelerator(cpu=True), model, name="pickled", optimizer=optimizer, **options
    ) as tracker:
        for _ in range(2):
            model.weight.grad = torch.ones(2)
            optimizer.step()
            tracker.push()
    loaded = for_transformers.EMACallback(name="pickled", **options)
    loaded.load_state_dict(tracker.state_dict())
    return {
        "lightning": (fitted, callback),
        "accelerate": (model, tracker),
        "transformers": (None, loaded),
    }


def plain_values():
    point = es.SweepPoint(0.05, 1.5, 0.01)
    return [
        *(es.Constant(0.9, start=1), es.Ramp(0.9), es.InversePower(0.9), es.HalfLife(steps=3)),
        *(es.ExponentialWarmup(0.9, 3), es.Cosine(0.9, 3), es.Uniform(), es.PowerFunction(0.1)),
        *(es.PostHoc(), dict(es.PostHoc()), es.Credentials(tls_ca="system")),
        *(es.Sweep("unet", 3, [point], point), compat.fme.EMAConfig(0.9)),
    ]


def _error_of(function, *arguments):
    try:
        function(*arguments)
    except es.Error as error:
        return error


def _dumps(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def loads(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def write(path):
    saved = {"drop-ins": {}}
    for kind, (make, _, _) in DROP_INS.items():
        if kind[0].isupper() and not hasattr(compat.timm, "ModelEma"):
            continue
        model = Net()
        before = go_on(kind, model, ema := make(model))
        saved["drop-ins"][kind] = _dumps((model, ema)), before, go_on(kind, model, ema)
    saved["integrations"] = {name: _dumps(both) for name, both in integrations().items()}
    saved["values"] = _dumps(plain_values())
    saved["stats"] = _dumps(es.Client().stats("pickled"))
    wrong = _error_of(compat.diffusers.EMAModel([torch.ones(1)]).step, [torch.ones(2)])
    saved["errors"] = _dumps([wrong, _error_of(es.Client().stats, "absent")])
    with open(path, "wb") as file:
        file.write(gzip.compress(_dumps(saved), mtime=0))


if __name__ == "__main__":
    import pickles  # So that its classes are not saved as those of __main__.

    pickles.write(sys.argv[1])
