"""Trains a tiny language model, sharded, through each framework's own code.

Every run takes `Job.steps` steps, evaluates after every second one, and saves a checkpoint after
the fourth. The process group exists already.
"""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, parallel
from torch.utils.data import DataLoader
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import ema_sidecar as es
from ema_sidecar.integrations.export import save_pretrained
from oracle import Oracle

SCHEDULE = es.Constant(0.8)
SAVED_STEP, RATE = 4, 0.02
ROWS = torch.randint(101, (120, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]
FSDP1 = fsdp.FullyShardedDataParallel


def language_model(**changes):
    """No size is a multiple of both 2 and 3. Its head is tied, and its first layer is frozen."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 134, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    settings = sizes | heads | {"vocab_size": 101, "tie_word_embeddings": True, "use_cache": False}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | changes))
    model.model.layers[0].requires_grad_(False)
    return model


def close(found, expected, tolerance=2e-6):
    options = {"check_dtype": False, "check_device": False, "rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(found, expected, **options)


def gathered(model):
    """The whole weights, by the frameworks' own means."""
    with contextlib.ExitStack() as stack:
        if any(isinstance(module, FSDP1) for module in model.modules()):
            stack.enter_context(FSDP1.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT))
        elif any(hasattr(one, "ds_id") for one in model.parameters()):
            zero = sys.modules["deepspeed"].zero
            stack.enter_context(zero.GatheredParameters(list(model.parameters())))
        state = model.state_dict()
        whole = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}
        return {k.removeprefix("module."): v.to("cpu", copy=True) for k, v in whole.items()}


@dataclasses.dataclass
class Job:
    """Follows a run in float64, and checks what each evaluation computes."""

    sharding: str  # fsdp2, hsdp, tp, fsdp1, fsdp1-flat, zero1, zero2 or zero3.
    is_full: bool  # Whether the framework's checkpoint is.
    folder: Path
    options: dict | None  # Of the average, if there is one.
    steps: int
    device: str = "cpu"
    resume: Path | None = None
    prefix: str = ""
    at_last_step: object = None

    def __post_init__(self):
        self.oracle, self.evaluations, self.ema = None, 0, None
        self.model, self._plain = language_model(), language_model().eval()
        self.model.lm_head.register_forward_hook(self._check_logits)
        self.model.model.embed_tokens.register_forward_pre_hook(self._note_inputs)

    @property
    def stage(self):
        return int(self.sharding[-1]) if self.sharding.startswith("zero") else None

    @property
    def average(self):
        return {k.removeprefix(self.prefix): v for k, v in self.oracle.values.items()}

    def begin(self, model):
        self.weights = gathered(model)
        self.oracle = Oracle(self.weights, SCHEDULE)
        if self.resume:
            self.oracle.values, self.oracle.step = torch.load(self.folder / "oracle"), SAVED_STEP

    def follow(self, model):
        self.weights.update(gathered(model))
        self.oracle.update()
        if self.oracle.step == SAVED_STEP and dist.get_rank() == 0:
            torch.save(self.oracle.values, self.folder / "oracle")
        if self.oracle.step == self.steps and self.at_last_step:
            self.at_last_step(self)

    def _note_inputs(self, _, inputs):
        self._inputs = inputs[0].cpu()

    def _check_logits(self, head, _, logits):
        if not head.training and self.options is not None and self.oracle is not None:
            self._plain.load_state_dict(self.average)
            with torch.autocast(self.device, enabled=False):
                expected = self._plain(self._inputs).logits
            close(logits, expected, 1e-4 if logits.dtype == torch.float32 else 0.02)
            self.evaluations += 1

    def check_export(self, model):
        """Every rank calls it, and can then load what was written."""
        folder = self.folder / "export"
        save_pretrained(self.ema, model, folder, prefix=self.prefix, max_shard_size="100KB")
        dist.barrier()
        with mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None):
            close(
                transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), self.average
            )
        config = json.loads((folder / "config.json").read_text())
        assert config["architectures"] == ["LlamaForCausalLM"]


def shard(job, model):
    """As a script does it by itself."""
    count, layers = dist.get_world_size(), list(model.model.layers)
    if job.sharding.startswith("fsdp1"):
        mixed = fsdp.MixedPrecision(torch.bfloat16, torch.float32)
        model = FSDP1(
            model,
            auto_wrap_policy=ModuleWrapPolicy([LlamaDecoderLayer]),
            use_orig_params=job.sharding == "fsdp1",
            mixed_precision=mixed,
            device_id=torch.device(job.device, 0 if job.device == "cuda" else None),
        )
        apply_activation_checkpointing(model, check_fn=lambda one: one in layers)
        return model
    mesh = dist.init_device_mesh(job.device, (count,))
    if job.sharding in ("hsdp", "tp"):
        shape = (count, 1) if count % 2 else (count // 2, 2)
        mesh = dist.init_device_mesh(job.device, shape, mesh_dim_names=("a", "b"))
    if job.sharding == "tp":
        columns, rows = parallel.ColwiseParallel, parallel.RowwiseParallel
        for layer in layers:
            plan = {"gate_proj": columns(), "up_proj": columns(), "down_proj": rows()}
            parallel.parallelize_module(layer.mlp, mesh["b"], plan)
        mesh = mesh["a"]
    for module in *layers, model:
        fsdp.fully_shard(module, mesh=mesh)
    return model


def trainable(model):
    return [one for one in model.parameters() if one.requires_grad]


def batches(rows=DATA):
    return DataLoader(rows, batch_size=2)


def deepspeed_config(job):
    """DeepSpeed resumes on another number of ranks only from what its own tool has converted."""
    import deepspeed

    # It would take minutes to compile a faster all-reduce.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed()
    zero = {"stage": job.stage, "stage3_param_persistence_threshold": 100}
    zero |= {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    return config | {"checkpoint": {"load_universal": bool(job.resume)}, "steps_per_print": 10**6}


def under_tracker(job):
    """With a plain `Tracker`, and torch.distributed.checkpoint or DeepSpeed's own."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    model = job.model.to(job.device)
    model = model if job.stage else shard(job, model)
    optimizer = torch.optim.AdamW(trainable(model), RATE)
    if job.stage:
        config = deepspeed_config(job)
        model = optimizer = sys.modules["deepspeed"].initialize(
            None, model, optimizer, config=config
        )[0]
    saved = {}
    if job.options is not None:
        job.ema = saved["ema"] = es.Tracker(model, optimizer=optimizer, **job.options)
    if job.resume and job.stage:
        model.load_checkpoint(job.resume)
    elif job.resume:
        saved["model"] = states.get_model_state_dict(model)
    if job.resume:
        dcp.load(saved, checkpoint_id=job.resume / "dcp")
    if "model" in saved:
        states.set_model_state_dict(model, saved["model"])
    job.begin(model)
    for step in range(job.oracle.step + 1, job.steps + 1):
        inputs = ROWS[2 * step + 20 * (job.sharding != "tp") * dist.get_rank() :][:2].to(job.device)
        model.train()
        loss = model(inputs, labels=inputs).loss
        model.backward(loss) if job.stage else loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if job.ema:
            job.ema.push()
        job.follow(model)
        if step % 2 == 0:
            with torch.no_grad():
                model(inputs)  # It leaves gathered weights behind.
                with job.ema.use_average() if job.ema else contextlib.nullcontext():
                    model.eval()
                    model(inputs)
        if step == SAVED_STEP and job.ema:
            if job.stage:
                model.save_checkpoint(job.folder / "saved")
            else:
                saved["model"] = states.get_model_state_dict(model)
            dcp.save(saved, checkpoint_id=job.folder / "saved" / "dcp")
    return model


def lightning_module(job):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.lm = job.model

        def configure_model(self):
            is_ours_to_do = isinstance(self.trainer.strategy, pl.strategies.ModelParallelStrategy)
            if is_ours_to_do and not hasattr(self.lm, "reshard"):
                shard(job, self.lm)

        def configure_optimizers(self):
            return torch.optim.AdamW(trainable(self), RATE)

        def training_step(self, batch):
            return self.lm(**batch).loss

        def validation_step(self, batch):
            self.lm(**batch)

        def on_train_start(self):
            job.begin(self.trainer.strategy.model)

        def on_train_batch_end(self, *_):
            job.follow(self.trainer.strategy.model)

    job.prefix = "lm."
    return Module()


def under_lightning(job):
    import lightning.pytorch as pl
    from lightning.pytorch import strategies
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from ema_sidecar.integrations.lightning import EMACallback

    if job.stage:
        strategy = strategies.DeepSpeedStrategy(config=deepspeed_config(job))
    elif job.sharding.startswith("fsdp1"):
        strategy = strategies.FSDPStrategy(
            auto_wrap_policy={LlamaDecoderLayer},
            activation_checkpointing_policy={LlamaDecoderLayer},
            state_dict_type="full" if job.is_full else "sharded",
            use_orig_params=job.sharding == "fsdp1",
        )
    else:
        sizes = dist.get_world_size(), 1
        strategy = strategies.ModelParallelStrategy(
            *sizes, save_distributed_checkpoint=not job.is_full
        )
    callbacks = [pl.callbacks.ModelCheckpoint(job.folder, "saved", every_n_train_steps=SAVED_STEP)]
    if job.options is not None:
        job.ema = EMACallback(**job.options)
    trainer = pl.Trainer(
        accelerator=job.device,
        devices=dist.get_world_size(),
        strategy=strategy,
        plugins=TorchElasticEnvironment(),
        max_steps=job.steps,
        val_check_interval=2,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(job.ema),
        callbacks=[job.ema, *callbacks] if job.ema else [],
    )
    module = lightning_module(job)
    trainer.fit(module, batches(), batches(DATA[:6]), ckpt_path=job.resume)
    return module.lm


def trainer_for(job, **changes):
    from ema_sidecar.integrations.transformers import EMACallback

    class Follow(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            job.begin(trainer.model)

        def on_step_end(self, *_, **__):
            job.follow(trainer.model)

    if job.stage:
        sharding = {"deepspeed": deepspeed_config(job)}
    else:
        config = {"version": 2 if job.sharding == "fsdp2" else 1, "sync_module_states": False}
        config |= {"state_dict_type": "FULL_STATE_DICT" if job.is_full else "SHARDED_STATE_DICT"}
        config |= {
            "use_orig_params": job.sharding != "fsdp1-flat",
            "activation_checkpointing": True,
        }
        sharding = {"fsdp": True, "fsdp_config": config}
    arguments = transformers.TrainingArguments(
        job.folder,
        per_device_train_batch_size=2,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        max_steps=job.steps,
        save_strategy="no" if job.options is None or job.resume else "steps",
        eval_strategy="steps",
        eval_steps=2,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
        **{"save_steps": SAVED_STEP} | sharding | changes,
    )
    if job.options is not None:
        job.ema = EMACallback(**job.options)
    callbacks = [job.ema, Follow()] if job.ema else [Follow()]
    data = {"train_dataset": DATA, "eval_dataset": DATA[:6]}
    trainer = transformers.Trainer(job.model, arguments, callbacks=callbacks, **data)
    return trainer


def under_trainer(job):
    trainer = trainer_for(job)
    trainer.train(job.resume and str(job.resume))
    trainer.evaluate()
    return job.model


def under_accelerate(job):
    import accelerate

    from ema_sidecar.integrations.accelerate import AcceleratedTracker

    if job.stage:
        plugin = {"deepspeed_plugin": accelerate.DeepSpeedPlugin(deepspeed_config(job))}
    else:
        is_old = job.sharding != "fsdp2"
        plugin = {
            "fsdp_plugin": accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=1 if is_old else 2,
                auto_wrap_policy="transformer_based_wrap",
                state_dict_type="FULL_STATE_DICT" if job.is_full else "SHARDED_STATE_DICT",
                use_orig_params=job.sharding == "fsdp1" if is_old else None,
            )
        }
    accelerator, model = accelerate.Accelerator(**plugin), job.model
    if job.sharding == "fsdp1-flat":  # Its optimizer must be made of the flat parameters.
        model = accelerator.prepare(model)
        optimizer, data = accelerator.prepare(torch.optim.AdamW(trainable(model), RATE), batches())
    else:
        optimizer = torch.optim.AdamW(trainable(model), RATE)
        model, optimizer, data = accelerator.prepare(model, optimizer, batches())
    if job.options is not None:
        job.ema = AcceleratedTracker(accelerator, model, optimizer=optimizer, **job.options)
        accelerator.register_for_checkpointing(job.ema)
    if job.resume:
        accelerator.load_state(job.resume)
    job.begin(model)
    for step, batch in zip(range(job.oracle.step + 1, job.steps + 1), data, strict=False):
        model.train()
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        if job.ema:
            job.ema.push()
        job.follow(model)
        if step % 2 == 0:
            with torch.no_grad(), job.ema.use_average() if job.ema else contextlib.nullcontext():
                model.eval()
                model(**batch)
        if step == SAVED_STEP and job.ema:
            accelerator.save_state(job.folder / "saved")
    if job.ema:
        job.ema.close()
    return accelerator.unwrap_model(model)
