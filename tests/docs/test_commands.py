"""The shell commands in the docs run, and no block of code is left without a test."""

import ast
import re
import socket
import subprocess

import safetensors.torch
import torch

import ema_sidecar as es
import pages
from harness import BIN, ROOT, wait_until

# A page, words of one of its blocks, and why no test runs that block as it is written.
NOT_RUN = [
    ("README.md", "scripts/demo", "CI is scripts/test, and tests/examples runs the demo's program"),
    ("docs/guides/containers.md", "kubectl apply", "it needs a cluster"),
    ("docs/guides/slurm.md", "apptainer build", "it needs a machine where Apptainer runs"),
    ("docs/guides/slurm.md", "apptainer exec", "likewise"),
    ("docs/guides/gpu.md", "numactl", "it needs several NUMA nodes and a GPU"),
    ("docs/guides/gpu.md", "finetune.py", "tests/examples runs both commands, with fewer steps"),
    ("docs/development.md", "gpu-bundle/run", "it runs these tests"),
]


def claims():
    """Yields the arguments of each `pages.code(...)` in the tests."""
    for file in (ROOT / "tests").rglob("*.py"):
        text = file.read_text()
        for node in ast.walk(ast.parse(text)) if "pages.code(" in text else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "pages.code":
                yield [ast.literal_eval(argument) for argument in node.args]


def test_each_block_is_taken_by_a_test_or_has_a_reason_not_to_be():
    find = pages.code
    taken = {(page, find(page, words)) for page, words, *_ in (*claims(), *NOT_RUN)}
    left = [
        f"{page}:{block.line}"
        for page in pages.PAGES
        for block in pages.other_than_python(page)
        if (page, block.code) not in taken
    ]
    assert not left, "run each in a test, through pages.code(page, words), or add it to NOT_RUN"


def test_a_daemon_with_tls_and_tokens_lets_the_evaluator_in(shell, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = pages.code("docs/guides/remote.md", "openssl rand")
    commands = commands.replace("0.0.0.0:7411", address).replace("HOST:7411", address)
    server, evaluator = commands.split("\n\n")
    shell(
        """openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 \
        -subj /CN=emad -addext subjectAltName=IP:127.0.0.1 -keyout emad.key -out emad.pem
        cp emad.pem ca.pem"""
    )
    log = tmp_path / "log"
    command = ["sh", "-ec", server.replace("emad --listen", f"exec {BIN}/emad --listen")]
    with log.open("w") as errors, subprocess.Popen(command, cwd=tmp_path, stderr=errors) as daemon:
        try:
            wait_until(lambda: "event=listening" in log.read_text() or daemon.poll() is not None)
            assert daemon.poll() is None, log.read_text()
            access = es.Credentials(tls_ca=tmp_path / "ca.pem", token_file=tmp_path / "full.token")
            options = {"schedule": es.Constant(0), "address": address, "credentials": access}
            es.Tracker({"w": torch.ones(2)}, name="guarded", **options).close()
            assert "guarded" in shell(evaluator)
        finally:
            daemon.terminate()


def test_cleaning_up_keeps_the_average_and_leaves_no_checkpoint(daemon_of_page, shell):
    es.Tracker({"w": torch.ones(2)}, name="net", schedule=es.Constant(0)).close()
    shell(pages.code("docs/guides/clean-up.md", "emactl prune"))
    assert safetensors.torch.load_file("net.safetensors")["w"].tolist() == [1, 1]
    assert not list(daemon_of_page.state.rglob("*.safetensors"))
    shell(pages.code("docs/guides/clean-up.md", "emactl stop"))
    assert daemon_of_page.process.wait(60) == 0


def test_the_doctor_finds_nothing_that_fails(daemon_of_page, shell):
    assert " ok " in shell(pages.code("docs/guides/troubleshoot.md", "emactl doctor"))


def test_the_links_of_the_readme_lead_somewhere():
    """MkDocs checks those of the other pages."""
    text = (ROOT / "README.md").read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", text):
        assert (ROOT / path).exists()
        if anchor:
            assert f"# {anchor}\n" in re.sub(r"(?<!#) ", "-", (ROOT / path).read_text().lower())
