"""Which of a teacher's tensors are taught, and from which."""

import copy

import pytest
import torch
from torch import nn

import ema_sidecar as es
from teachers import History, assert_holds, teacher_of
from training import Training, assert_same_bits, copy_of, network


class Pair(nn.Module):
    """As BYOL has it: the student has a head that the teacher lacks."""

    def __init__(self):
        super().__init__()
        self.student, self.head = network(), nn.Linear(64, 64)
        self.teacher = teacher_of(self.student)

    def forward(self, inputs):
        return self.head(self.student(inputs)) - self.teacher(inputs)


def under(prefix, values):
    return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}


@pytest.mark.parametrize("names", [None, {"": "student"}, {"": "student."}, "student.{}".format])
@pytest.mark.parametrize("frozen", ["once", "ignore", "average"])
def test_a_teacher_inside_the_model_is_left_out_of_the_average(frozen, names, track):
    training = Training(model := Pair())
    tracker = track(model, optimizer=training.optimizer, frozen=frozen)
    history = History(model)
    training.run(2, tracker, history)
    tracker.teach(model.teacher, names=names)
    for step in range(3, 8):
        training.run(1, tracker, history)
        assert_holds(model.teacher.state_dict(), under("student.", history.taught(step)))
    assert not under("teacher.", tracker.state_dict()["rules"])
    held = copy_of(model.teacher)
    with tracker.use_average():
        assert_holds(model.head.state_dict(), under("head.", history.values))
        assert_same_bits(model.teacher.state_dict(), held)
    tracker.close()


@pytest.mark.parametrize("order", ["state first", "teacher first", "the daemon's"])
def test_a_model_with_its_teacher_inside_is_resumed(order, track, name):
    training = Training(model := Pair())
    tracker = track(model)
    tracker.teach(model.teacher)
    training.run(3, tracker)
    state = copy.deepcopy(tracker.state_dict())
    tracker.close()
    again = Pair()
    tracker = track(again, if_exists="resume" if order == "the daemon's" else "replace")
    if order == "teacher first":
        tracker.teach(again.teacher)
    if order != "the daemon's":
        tracker.load_state_dict(state)
    else:
        with pytest.raises(es.Mismatch, match=r"registered as ignore.* call teach\(\) first"):
            tracker.push(4)
    if order != "teacher first":
        tracker.teach(again.teacher)
    tracker.push(4)
    assert_same_bits(
        again.teacher.state_dict(), under("student.", state["tracks"]["default"]["tensors"])
    )


def test_a_second_adapter_is_taught_from_the_first(track):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0", "3"], init_lora_weights=False)
    model = peft.get_peft_model(network().eval(), config)
    model.add_adapter("teacher", config)
    training, base = Training(model.eval()), under("base_model.model.0.base_layer", copy_of(model))
    tracker, history = track(model, optimizer=training.optimizer), History(model)
    with pytest.raises(es.InvalidArgument, match=r"map its names to the student's.*set_adapter"):
        tracker.teach(model, names={"default": "teacher"})
    tracker.teach(model, names={"teacher": "default"})
    for step in range(1, 7):
        model.set_adapter("teacher")
        model(torch.randn(2, 64))
        model.set_adapter("default")
        training.run(1, tracker, history)
        taught = history.taught(step)
        expected = {k.replace("default", "teacher"): taught[k] for k in taught if "default" in k}
        assert len(expected) == 4
        assert_holds(model.state_dict(), expected)
    assert_same_bits(under("base_model.model.0.base_layer", model.state_dict()), base)
    assert not [key for key in tracker.snapshot().state_dict() if "teacher" in key]
    tracker.close()


def test_what_is_ignored_shared_or_mapped_to_nothing_is_left_alone(track):
    training = Training()
    teacher = teacher_of(training.model)
    teacher[0].weight, teacher[3].bias = training.model[0].weight, nn.Parameter(torch.ones(9))
    teacher.extra = nn.Parameter(torch.ones(2))
    tracker, history = track(training.model, ignore_names="3.bias"), History(training.model)
    tracker.teach(teacher, lag=0, names=lambda name: None if name == "extra" else name)
    untaught = Training()
    training.run(3, tracker, history)
    untaught.run(3)
    assert_same_bits(training.model.state_dict(), untaught.model.state_dict())
    assert (torch.cat([teacher[3].bias, teacher.extra]) == 1).all()
    assert_holds(teacher.state_dict(), {"3.weight": history.values["3.weight"]})


def test_a_tie_on_either_side_is_kept_or_refused(track):
    tied = torch.ones(3)
    tracker = track({"a": tied, "b": tied, "c": torch.zeros(3)})
    tracker.teach(apart := {"a": torch.zeros(3), "b": torch.zeros(3).half()})
    assert all((one == 1).all() for one in apart.values())
    tracker.teach(dict.fromkeys("ab", both := torch.zeros(3)))
    assert (both == 1).all()
    with pytest.raises(
        es.Mismatch, match='"c" is tied to "a" in the teacher, but not in the model'
    ):
        tracker.teach(dict.fromkeys("ac", torch.zeros(3)))


def test_of_two_modules_that_fit_one_must_be_named(track):
    critics = nn.ModuleDict({"first": network(1), "second": network(2), "actor": nn.Linear(2, 2)})
    tracker, target = track(critics), teacher_of(network())
    with pytest.raises(es.InvalidArgument, match=r'"first", "second"; choose one, .*"": "first"'):
        tracker.teach(target)
    tracker.teach(target, names={"": "second"})
    assert_same_bits(target.state_dict(), critics["second"].state_dict())


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"lag": 2}, es.InvalidArgument, "lag must be 0 or 1, not 2"),
        ({"every": 0}, es.InvalidArgument, "every must be 1 or more"),
        ({"every": 1.5}, TypeError, "every must be an integer"),
        ({"buffers": "copy"}, TypeError, "buffers must be True or False"),
        ({"track": "other"}, es.NotFound, 'no track "other"'),
        ({"names": "student"}, TypeError, "names must be a mapping or a function"),
        ({"names": {"eigh": "x"}}, es.InvalidArgument, 'key "eigh", which is no part of a name'),
        ({"names": {"3": "4"}}, es.Mismatch, '"3.weight" .* is not in the model as "4.weight"'),
        ({"names": {"3": "0"}}, es.Mismatch, r'"3.weight" of the teacher has shape \[64, 128\]'),
        ({"teacher": network().to("meta")}, es.InvalidArgument, "meta device"),
        ({"teacher": {"0.bias": torch.zeros(128).long()}}, es.Mismatch, "has dtype torch.int64"),
        ({"teacher": [torch.zeros(1)]}, TypeError, "the teacher must be a module or a mapping"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(options, kind, words, track):
    training = Training()
    tracker, teacher = track(training.model), teacher_of(training.model)
    before = copy_of(teacher)
    with pytest.raises(kind, match=words):
        tracker.teach(**{"teacher": teacher} | options)
    training.run(2, tracker)
    assert_same_bits(teacher.state_dict(), before)


def test_it_is_refused_where_it_would_spoil_the_student_or_depend_on_timing(track, name):
    model = Pair()
    tracker = track(model)
    with pytest.raises(es.InvalidArgument, match="no tensor to be taught"):
        tracker.teach(model)
    with pytest.raises(es.InvalidArgument, match="is trained, and would be taught from"):
        tracker.teach(model.student)
    with tracker.use_average(), pytest.raises(es.Error, match="outside use_average"):
        tracker.teach(model.teacher)
    assert tracker.state_dict()["rules"].keys() == model.state_dict().keys()
    with pytest.raises(es.InvalidArgument, match='leave out when_busy="skip"'):
        track(network(), name=f"{name}-skips", when_busy="skip").teach(network())


def test_a_teacher_that_no_longer_fits_stops_the_push_until_it_is_given_again(track):
    weights, teacher = {"w": torch.ones(3)}, {"w": torch.zeros(3)}
    tracker = track(weights)
    tracker.teach(teacher)
    weights["w"] = torch.ones(4)
    tracker.refresh()
    with pytest.raises(es.Mismatch, match=r"shape \[3\] in the teacher, and \[4\] in the model"):
        tracker.push()
    teacher["w"] = torch.zeros(4)
    tracker.push()
    weights["v"], teacher["v"] = torch.ones(1), torch.zeros(1)
    tracker.refresh()
    with pytest.raises(es.Mismatch, match=r'gained or lost "v"; call teach\(\) again'):
        tracker.push()
    tracker.teach(teacher)
    tracker.push()
    assert tracker.step == 2
    assert_same_bits(teacher, weights)
