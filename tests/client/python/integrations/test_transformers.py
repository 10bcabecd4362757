import functools

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import ema_sidecar as es
from ema_sidecar.integrations.transformers import EMACallback
from releases import needs
from training import assert_same_bits, copy_of, is_lent
from windows import window

SCHEDULE = es.Ramp(0.9)  # It depends on the step, so a wrong count shows.
TOKENS = torch.randint(64, (24, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 64, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def on(**events):
    """A callback from functions of the trainer's state."""
    methods = {
        event: lambda _, args, state, *__, call=call, **___: call(state) and None
        for event, call in events.items()
    }
    return type("On", (TrainerCallback,), methods)()


def evaluations_of(model):
    """A list that gets the weights of each forward pass in evaluation mode."""
    seen = []
    model.register_forward_pre_hook(lambda m, _: None if m.training else seen.append(copy_of(m)))
    return seen


@pytest.fixture
def ema(name):
    return lambda **options: EMACallback(**{"name": name, "schedule": SCHEDULE, **options})


@pytest.fixture
def trainer(tmp_path):
    def make(model, *callbacks, model_init=None, **options):
        defaults = {
            "output_dir": tmp_path,
            "max_steps": 8,
            "learning_rate": 0.01,
            "per_device_train_batch_size": 4,
            "save_strategy": "steps" if "save_steps" in options else "no",
            "eval_strategy": "steps" if "eval_steps" in options else "no",
            "use_cpu": True,
            "disable_tqdm": True,
            "report_to": "none",
        }
        return Trainer(
            model,
            TrainingArguments(**defaults | options),
            train_dataset=DATA,
            eval_dataset=DATA[:4],
            callbacks=list(callbacks),
            model_init=model_init,
        )

    return make


@pytest.fixture
def followed(follower):
    """Returns a model, its oracle, and the callback that keeps that up to date."""
    model = gpt2()
    oracle = follower(model, SCHEDULE)
    return model, oracle, on(on_step_end=lambda _: oracle.follow())


def check(oracle, snapshot):
    """Like Oracle.check, for a model with tied tensors, whose names come in another order."""
    assert snapshot.step == oracle.step
    oracle.check_tensors(snapshot.state_dict())


@pytest.mark.parametrize("compiled", [False, True])
def test_it_pushes_once_for_each_accumulated_step(compiled, ema, trainer, followed, client, name):
    model, oracle, follow = followed
    if compiled:
        model.transformer.h[0].mlp = torch.compile(model.transformer.h[0].mlp, backend="eager")
        oracle.weights = lambda: {
            key.replace("._orig_mod", ""): value for key, value in model.state_dict().items()
        }
    trainer(model, ema(), follow, gradient_accumulation_steps=4, max_steps=6).train()
    check(oracle, client.snapshot(name))
    stats = client.stats(name)
    assert (stats.applied, stats.repeated, stats.capture) == (6, 0, "lend")
    assert stats.state == "finished"


def test_windows_go_on_from_a_checkpoint_in_the_middle_of_a_block(
    archiving, ema, trainer, name, tmp_path
):
    schedule, seen = es.Windows(3, archive_dtype=torch.float32), {}
    for checkpoint, rate in (None, 0.01), (tmp_path / "checkpoint-4", 0.05):
        model = gpt2()
        model.lm_head.weight.register_hook(lambda gradient, rate=rate: gradient + rate)
        note = on(
            on_step_end=lambda s, m=model: seen.update(
                {s.global_step: m.lm_head.weight.detach().clone()}
            )
        )
        trainer(model, ema(schedule=schedule), note, save_steps=4).train(
            checkpoint and str(checkpoint)
        )
        snapshot = archiving.client.snapshot(name, last=8, anneal="1-sqrt")
        steps, mean = window(seen, 3, 8, "1-sqrt")
        assert snapshot.window == steps == (1, 8)
        torch.testing.assert_close(snapshot.state_dict()["lm_head.weight"], mean.float())


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_steps_that_amp_skipped_are_not_pushed(optim, ema, trainer, followed, client, name):
    model, oracle, follow = followed
    made = trainer(model, ema(), follow, optim=optim)
    made.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4)
    model.lm_head.weight.register_hook(
        lambda gradient: gradient * (torch.inf if made.state.global_step in (0, 5) else 1)
    )
    made.train()
    assert oracle.step == 6
    check(oracle, client.snapshot(name))


def test_the_forward_and_backward_pass_run_while_the_loan_is_open(
    ema, trainer, followed, new_daemon, name
):
    model, oracle, follow = followed
    daemon, passes = new_daemon().start(), []
    callback = ema(address=daemon.address)

    def before_push(state):
        if state.global_step == 7:
            callback.tracker.wait()
            daemon.pause()

    def after_backward(state):
        if state.global_step == 7:
            passes.append((callback.tracker.step, is_lent(model.lm_head.weight)))
            daemon.resume()

    pause = on(on_step_end=before_push, on_pre_optimizer_step=after_backward)
    trainer(model, pause, callback, follow, gradient_accumulation_steps=2).train()
    assert passes == [(7, True)]
    stats = daemon.client.stats(name)
    assert (stats.applied, stats.disturbed, stats.capture) == (8, 0, "lend")
    check(oracle, daemon.client.snapshot(name))


def test_training_is_the_same_bit_for_bit(ema, trainer):
    def run(*callbacks):
        model = gpt2()
        trainer(model, *callbacks, eval_steps=3, save_steps=6).train()
        return copy_of(model) | {"random": torch.get_rng_state()}

    assert_same_bits(run(ema()), run())


def test_evaluation_sees_the_average_and_files_hold_the_training_weights(
    ema, trainer, followed, tmp_path
):
    model, oracle, follow = followed
    seen, made = evaluations_of(model), trainer(model, ema(), follow, eval_steps=8, save_steps=8)
    made.train()
    weights = copy_of(model)
    made.evaluate({"first": DATA[:4], "second": DATA[4:8]})
    made.predict(DATA[:4])
    assert len(seen) == 4
    for one in seen:
        oracle.check_tensors(one)
    assert_same_bits(model.state_dict(), weights)

    made.save_model(tmp_path / "final")
    assert not (tmp_path / "final/ema_sidecar.pt").exists()
    for folder in ("checkpoint-8", "final"):
        saved = load_file(tmp_path / folder / "model.safetensors")
        assert_same_bits(saved, {key: weights[key] for key in saved})


def test_save_model_says_once_that_it_wrote_the_training_weights(ema, trainer, tmp_path, caplog):
    made = trainer(gpt2(), callback := ema(), max_steps=2, save_steps=1)
    made.train()
    with callback.use_average():
        made.save_model(tmp_path / "average")
    assert "save_model" not in caplog.text
    made.save_model()
    made.save_model(tmp_path / "again")
    assert caplog.text.count("save_model() wrote the training weights, and not the average") == 1


def test_the_trainers_own_schedule_free_optimizer_trains_as_without_the_callback(ema, trainer):
    def run(*callbacks):
        model = gpt2()
        options = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
        trainer(model, *callbacks, eval_steps=4, max_steps=10, **options).train()
        return copy_of(model)

    assert_same_bits(run(ema()), run())


def test_a_callback_can_be_added_and_removed_later(ema, trainer, followed):
    model, oracle, follow = followed
    seen, made, callback = evaluations_of(model), trainer(model, follow, max_steps=2), ema()
    made.add_callback(callback)
    made.train()
    made.evaluate()
    oracle.check_tensors(seen[-1])
    made.remove_callback(callback)
    made.evaluate()
    assert_same_bits(seen[-1], model.state_dict())


def test_an_interrupted_evaluation_leaves_the_training_weights_and_training_can_go_on(
    ema, trainer, followed, client, name
):
    def interrupt(_):
        raise KeyboardInterrupt

    model, oracle, follow = followed
    failing = on(on_prediction_step=interrupt)
    made = trainer(model, ema(), follow, failing, eval_steps=5)
    with pytest.raises(KeyboardInterrupt):
        made.train()
    assert torch.equal(oracle.parameters(), oracle.last)
    made.remove_callback(failing)
    made.train()
    assert oracle.step == 13
    check(oracle, client.snapshot(name))


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_resumed_run_equals_the_unbroken_one(elsewhere, ema, trainer, client, name, tmp_path):
    unbroken, resumed = gpt2(), gpt2()
    trainer(unbroken, ema(), output_dir=tmp_path / "a", save_steps=4).train()
    expected = client.snapshot(name)
    if elsewhere:  # Where another run has left a checkpoint of the same step.
        other = ema(name=f"{name}-other")
        trainer(gpt2(), other, output_dir=tmp_path / "b", save_steps=4, max_steps=4).train()
        trainer(resumed, ema(), output_dir=tmp_path / "b").train(tmp_path / "a/checkpoint-4")
    else:
        (tmp_path / "a/checkpoint-8").rename(tmp_path / "gone")
        trainer(resumed, ema(), output_dir=tmp_path / "a").train(resume_from_checkpoint=True)
    found = client.snapshot(name)
    assert (found.step, found.run_id != expected.run_id) == (8, True)
    assert_same_bits(found.state_dict(), expected.state_dict())
    assert_same_bits(resumed.state_dict(), unbroken.state_dict())


def test_a_checkpoint_without_an_average_starts_one_with_a_warning(ema, trainer, client, name):
    trainer(gpt2(), max_steps=2, save_steps=2).train()
    with pytest.warns(es.AverageWarning, match="checkpoint-2 has no average, so one starts"):
        trainer(gpt2(), ema(), max_steps=5).train(resume_from_checkpoint=True)
    assert client.stats(name).step == 3


def test_a_checkpoint_has_its_average_before_older_ones_are_deleted(ema, trainer, tmp_path):
    found = []

    def look(_):
        files = tmp_path.glob("*/ema_sidecar*")
        found.append({path.parent.name: torch.load(path)["step"] for path in files})

    trainer(gpt2(), on(on_save=look), ema(), max_steps=4, save_steps=2, save_total_limit=1).train()
    assert found == [{"checkpoint-2": 2}, {"checkpoint-4": 4}]


@needs("transformers", "5")
def test_the_checkpoint_after_a_sigterm_has_the_average(ema, trainer, tmp_path, monkeypatch):
    def request(state):
        jit.jit_manager.is_checkpoint_requested = state.global_step == 2

    monkeypatch.setattr("signal.signal", lambda *_: None)
    made = trainer(gpt2(), ema(), on(on_optimizer_step=request), enable_jit_checkpoint=True)
    (jit,) = (one for one in made.callback_handler.callbacks if hasattr(one, "jit_manager"))
    made.train()
    assert torch.load(tmp_path / "checkpoint-3/ema_sidecar.pt")["step"] == 3


def test_the_best_model_comes_with_its_own_average(ema, trainer, client, name):
    model = gpt2()
    seen = evaluations_of(model)
    best = {"load_best_model_at_end": True, "metric_for_best_model": "youth", "save_total_limit": 1}
    made = trainer(model, ema(), eval_steps=4, save_steps=4, **best)
    made.compute_metrics = lambda _: {"youth": -made.state.global_step}
    made.train()
    made.evaluate()
    assert len(seen) == 3
    assert_same_bits(seen[-1], seen[0])
    snapshot = client.snapshot(name)
    assert (snapshot.step, snapshot.run_state) == (4, "finished")
    assert_same_bits(snapshot.state_dict(), seen[0])


def test_loading_the_best_model_disturbs_no_loan(ema, trainer, client, name):
    def stop(state):
        made.control.should_training_stop = state.global_step == 6

    options = {"eval_steps": 4, "save_steps": 4, "load_best_model_at_end": True}
    made = trainer(gpt2(), ema(), on(on_step_end=stop), **options)
    made.train()  # A disturbed loan would warn, which fails the test.
    assert (made.state.global_step, client.stats(name).step) == (6, 4)


def test_each_model_from_model_init_gets_its_own_average(ema, trainer, client, name):
    made = trainer(None, ema(), model_init=gpt2, max_steps=2)
    made.train()
    first = client.snapshot(name)
    made.train()
    assert client.snapshot(name).run_id != first.run_id
    assert_same_bits(client.snapshot(name).state_dict(), first.state_dict())


def test_the_frozen_base_of_an_adapter_is_left_out(ema, trainer, client, name, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    trainer(peft.get_peft_model(gpt2(), config), ema(), max_steps=2, save_steps=2).train()
    assert client.stats(name).tracks["default"].bytes == 4 * (4 * 64 + 192 * 4)
    assert len(torch.load(tmp_path / "checkpoint-2/ema_sidecar.pt")["rules"]) == 2


def test_evaluating_before_there_is_an_average_warns(ema, trainer):
    callback = ema()
    with pytest.warns(es.AverageWarning, match="evaluated with its own weights"):
        trainer(gpt2(), callback).evaluate()
    with pytest.raises(es.NotFound, match="train first"), callback.use_average():
        pass


def test_two_callbacks_are_refused(ema, trainer):
    with pytest.raises(es.InvalidArgument, match="takes one EMACallback"):
        trainer(gpt2(), ema(), ema(name="second"))


def test_a_callback_with_no_name_resumes_from_its_checkpoint_and_leaves_no_model(
    trainer, followed, client, tmp_path
):
    model, oracle, follow = followed
    before, trainer = client.models(), functools.partial(trainer, lr_scheduler_type="constant")
    trainer(model, EMACallback(schedule=SCHEDULE), follow, max_steps=4, save_steps=4).train()
    callback = EMACallback(schedule=SCHEDULE)
    trainer(model, callback, follow).train(resume_from_checkpoint=tmp_path / "checkpoint-4")
    assert callback.state_dict()["step"] == 8
    with callback.use_average():
        oracle.check_tensors(model.state_dict())
    assert set(client.models()) <= set(before)


def test_a_callback_that_trains_again_takes_its_name_from_no_live_run(trainer, ema, script):
    callback = ema()
    trainer(gpt2(), callback, max_steps=1).train()
    code = """
        es.Tracker({"w": torch.ones(1)}, name=NAME, schedule=es.Uniform(), if_exists="replace")
        print("running")
        input()
    """
    script(code).expect("running")
    with pytest.raises(es.AlreadyExists, match="another trainer"):
        trainer(gpt2(), callback, max_steps=1).train()


def test_a_second_adapter_that_is_a_teacher_is_resumed(ema, trainer, tmp_path):
    def train(checkpoint):
        config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
        model, callback = peft.get_peft_model(gpt2(), config), ema(name=None)
        model.add_adapter("teacher", config)
        callback.teach(model, every=3, names={"teacher": "default"})
        trainer(model, callback, save_steps=5).train(checkpoint)
        return {key: value for key, value in model.state_dict().items() if "lora" in key}

    whole = train(None)
    assert len(whole) == 4
    assert all(value.any() for value in whole.values())
    assert_same_bits(train(str(tmp_path / "checkpoint-5")), whole)
