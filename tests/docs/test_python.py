"""The Python in the README and the manual runs as it is written."""

import gc
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ema_sidecar as es
import pages
from harness import ROOT, wait_until
from training import reset_accelerate

pytestmark = [
    pytest.mark.usefixtures("daemon_of_page"),
    pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore:.*(LeafSpec|pin_memory)"),
]


def scripts(page):
    """Saves each block that begins with a file's name, and returns the others."""
    others = []
    for block in pages.python(page):
        if name := re.match(r"# (\w+\.py)\n", block.code):
            Path(name[1]).write_text(block.code)
        else:
            others.append(block)
    return others


@pytest.fixture
def run(daemon_of_page):
    """Runs blocks in this process, which has imported torch already, and gives their variables."""
    names = {}

    def run(page, blocks=None, replacing=None):
        for block in blocks or scripts(page):
            code = "\n" * (block.line - 1) + block.code
            for old, new in (replacing or {}).items():
                code = code.replace(old, new)
            names.clear()
            exec(compile(code, ROOT / page, "exec"), names)
        return names

    gc.freeze()  # Collecting garbage is slow with this much imported.
    yield run
    reset_accelerate()
    names.clear()
    gc.collect()  # A drop-in ends its run when it is collected, and needs its daemon for that.
    gc.unfreeze()


def run_alone(page):
    code = "\n".join(block.code for block in scripts(page))
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def step_of(name):
    return es.Client().stats(name).step


def test_every_page_with_python_is_named_in_this_file():
    # A sharded job runs with the others, which have paid for the imports.
    sharded = ROOT / "tests/client/python/distributed/scenarios/guide.py"
    text = Path(__file__).read_text() + sharded.read_text()
    assert [page for page in pages.PAGES if pages.python(page) and f'"{page}"' not in text] == []


def test_the_readme_prints_the_last_step():
    assert run_alone("README.md") == "100\n"


def test_the_tutorial_prints_what_it_shows(shell):
    assert not scripts("docs/tutorial.md")
    install = pages.code("docs/tutorial.md", "scripts/wheel")
    assert install == pages.code("docs/guides/install.md", "scripts/wheel")
    for session in (
        pages.code("docs/tutorial.md", "$ python train.py"),
        pages.code("docs/tutorial.md", "$ python score.py"),
        pages.code("docs/tutorial.md", "$ emactl list"),
    ):
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.MULTILINE):
            if command == "emactl list":
                wait_until(lambda: es.Client().stats("tutorial").shelved)
            assert shell(command) == re.sub("started emad .*\n", "", shown)  # Ours was running.


def test_the_evaluator_of_a_plain_loop_scores_its_last_step(shell):
    assert not scripts("docs/guides/own-loop.md")
    output = shell(pages.code("docs/guides/own-loop.md", "python evaluate.py"))
    assert "loss of the average:" in output
    assert float(re.search(r"^300 (.*)", output, re.MULTILINE)[1]) < 0.01


def test_the_evaluator_keeps_the_best_of_the_plain_loop(shell):
    assert not scripts("docs/guides/own-loop.md") + scripts("docs/guides/evaluate.md")
    output = shell(pages.code("docs/guides/evaluate.md", "python score.py"))
    assert "the best step is 300" in output
    assert (load_file("best.safetensors")["weight"] - torch.eye(128)).abs().max() < 0.1


def test_a_window_is_pulled_as_python_has_it(run, shell):
    assert run("docs/guides/windows.md")["snapshot"].window == (801, 1000)
    shell(pages.code("docs/guides/windows.md", "emactl pull lm"))
    window = es.Client().snapshot("lm", last=400, anneal="1-sqrt").state_dict()
    torch.testing.assert_close(load_file("lm.safetensors"), window, rtol=0, atol=0)


def test_the_teachers_settings_give_a_reference_model_that_is_synced_as_trl_does(run):
    blocks = pages.python("docs/guides/teachers.md")
    first = run("docs/guides/teachers.md", blocks[:1])
    assert not torch.equal(first["teacher"][0].weight, first["student"][0].weight.bfloat16())
    run("docs/guides/teachers.md", blocks[1:2])
    byol = run("docs/guides/teachers.md", blocks[2:3])
    assert "teacher.weight" in byol["ema"].state_dict()["left_out"]
    kept = {"data = [": "start = copy.deepcopy(model)\ndata = ["}
    names = run("docs/guides/teachers.md", blocks[3:], kept)
    three = (names[one].parameters() for one in ("reference", "start", "model"))
    for reference, start, policy in zip(*three, strict=True):
        torch.testing.assert_close(reference, 0.4 * start + 0.6 * policy)


def test_saved_folders_are_merged(run, shell):
    run("docs/guides/merge.md")
    shell(pages.code("docs/guides/merge.md", "emactl merge"))
    key = "transformer.wpe.weight"
    a, b, c = (load_file(f"step-{step}/model.safetensors")[key] for step in (100, 200, 300))
    torch.testing.assert_close(load_file("merged.safetensors")[key], (a + b + 2 * c) / 4)


def test_trials_run_side_by_side_and_are_pruned(shell):
    assert not scripts("docs/guides/many-runs.md")
    output = shell(pages.code("docs/guides/many-runs.md", "python trial.py"))
    losses = dict(re.findall(r"rate (.*): loss (.*)", output))
    assert float(losses["0.1"]) < float(losses["0.01"])
    assert es.Client().models() == ["sweep-0.1"]
    assert load_file("best.safetensors")["weight"][0, 0] > 0.9
    shell(pages.code("docs/guides/many-runs.md", "emactl prune"))
    assert es.Client().models() == []


def test_diffusers_loads_the_average_that_the_daemon_has(run):
    average = run("docs/guides/diffusers.md")["average"]
    snapshot = es.Client().snapshot("unet")
    assert snapshot.step == 5
    torch.testing.assert_close(snapshot.state_dict(), dict(average.state_dict()), rtol=0, atol=0)


def test_the_trainer_exports_its_average(run):
    exported = run("docs/guides/trainer.md")["GPT2LMHeadModel"].from_pretrained("gpt2-ema")
    snapshot = es.Client().snapshot("gpt2")
    assert snapshot.step == 4
    assert torch.equal(exported.lm_head.weight, snapshot.state_dict()["lm_head.weight"])


@pytest.mark.parametrize(
    ("page", "name", "step"),
    [
        ("docs/guides/accelerate.md", "acc", 4),
        ("docs/guides/lightning.md", "copier", 16),
        ("docs/guides/sizing.md", "busy", 101),
        ("docs/guides/sweep.md", "line", 1000),
    ],
)
def test_a_guide_pushes_each_of_its_steps(page, name, step, run):
    run(page)
    assert step_of(name) == step


def test_a_drop_in_is_lent_the_weights(run):
    stats = es.Client().stats(run("docs/guides/replace-ema.md")["ema"].sidecar_name)
    assert (stats.step, stats.capture) == (20, "lend")


def test_a_run_resumes_and_an_imported_one_goes_on(run, shell):
    page = "docs/guides/resume.md"
    *first, last = scripts(page)
    run(page, first)
    assert (step_of("job"), step_of("imported")) == (20, 1)
    shell(pages.code("docs/guides/resume.md", "emactl import"))
    run(page, [last])
    assert step_of("base") == 50001


def test_the_average_goes_to_a_gpu(run, double):
    run("docs/guides/gpu.md", replacing={".cuda()": ""})  # PyTorch cannot train on the double.
    stats = es.Client().stats("on-gpu")
    assert (stats.step, stats.device) == (10, "cuda:0")
    es.Client().delete("on-gpu")


def test_deltas_go_to_a_daemon_on_tcp(run, new_daemon):
    remote = new_daemon("--no-checkpoints", address="127.0.0.1:0").start()
    run("docs/guides/remote.md", replacing={"ema-host:7411": remote.address})
    stats = remote.client.stats("table")
    assert (stats.step, stats.transport) == (10, "delta")


def test_two_ranks_train_and_a_reader_gets_the_whole_model(
    daemon_of_page, tcp_daemon, run, shell, monkeypatch
):
    page = "docs/guides/distributed.md"
    reader = scripts(page)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torchrun = pages.code("docs/guides/distributed.md", "torchrun")
    shell(torchrun.replace("torchrun", "python -m torch.distributed.run --local-addr=127.0.0.1"))
    assert step_of("lm") == 10

    hosts = {"node-0:7411": daemon_of_page.address, "node-1:7411": tcp_daemon.address}
    model = run(page, reader, hosts)["model"]
    pull = pages.code("docs/guides/distributed.md", "pull lm")
    shell(re.sub(r"node-\d:7411", lambda host: hosts[host[0]], pull))
    assert torch.equal(load_file("lm.safetensors")["weight"], model.weight)


def test_generated_stubs_are_enough_for_a_client(shell):
    Path("proto").symlink_to(ROOT / "proto")
    shell(pages.code("docs/reference/protocol.md", "grpc_tools.protoc"))
    run_alone("docs/reference/protocol.md")
