"""Teachers under each framework, in one process."""

import pickle

import pytest
import torch

from taught_runs import RUNS, Student, under_lightning, under_transformers
from teachers import assert_holds
from training import assert_same_bits, reset_accelerate

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*(LeafSpec|exists and is not empty|in eval mode)"),
]


def unbroken_and_resumed(run, make, name, folder):
    whole, resumed = make(), make()
    run(whole, name, folder, resume=False)
    reset_accelerate()
    run(resumed, f"{name}-resumed", folder, resume=True)
    whole.check()
    assert len(resumed.seen) == 4
    for found, expected in zip(resumed.seen, whole.seen[4:], strict=True):
        assert_same_bits(found, expected)
    assert_same_bits(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize(("inside", "every"), [(True, 3), (False, 1), (False, 3)])
@pytest.mark.parametrize("run", RUNS)
def test_a_resumed_run_has_the_teachers_of_an_unbroken_one(run, inside, every, name, tmp_path):
    unbroken_and_resumed(run, lambda: Student(inside=inside, every=every), name, tmp_path)


def test_a_checkpoint_with_no_teacher_fills_it_from_the_average(name, tmp_path):
    untaught, model = Student(inside=False), Student(inside=False)
    untaught.teach = lambda _: None
    under_transformers(untaught, name, tmp_path, resume=False)
    under_transformers(model, f"{name}-resumed", tmp_path, resume=True)
    saved = torch.load(tmp_path / "checkpoint-4" / "ema_sidecar.pt")["tracks"]["default"]["tensors"]
    assert_holds(model.seen[0], {k: saved[f"net.{k}"].double() for k in ("0.weight", "3.bias")})


def test_a_callback_that_goes_on_to_another_model_lets_go_of_the_first_teacher(name, tmp_path):
    first, second = Student(inside=True), Student(inside=True)
    ema = under_lightning(first, None, tmp_path / "first", resume=False)
    held = {key: value.clone() for key, value in first.teacher.state_dict().items()}
    assert pickle.loads(pickle.dumps(ema)).state_dict()["step"] == 8
    under_lightning(second, None, tmp_path / "second", resume=False, ema=ema)
    second.check()
    assert_same_bits(first.teacher.state_dict(), held)
