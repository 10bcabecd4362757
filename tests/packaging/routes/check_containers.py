"""The files in docker/. Compose itself runs the services, with Podman in the place of Docker."""

import contextlib
import functools
import json
import os
import shlex
import shutil
import signal
import subprocess
import threading

import pytest
import yaml

import pages
from pages import ROOT

README = pages.python("README.md")[0].code
FATBIN_MAGIC = "50ed55ba"
KUBERNETES = ROOT / "docker" / "kubernetes.yaml"
# Compose would build images from a base in a registry, so it is given those of `image`.
AS_BUILT = "--no-build", "--pull=never"


def files_of(command):
    """Returns what stands between `docker compose` and `up`."""
    words = shlex.split(command)
    return words[2 : words.index("up")]


DEMO = files_of(pages.code("docs/guides/containers.md", "compose.yaml up"))
GPU_DEMO = files_of(pages.code("docs/guides/containers.md", "compose.gpu.yaml up"))


def test_the_dockerfile_passes_hadolint(podman):
    podman.host("hadolint", "--failure-threshold=style", ROOT / "docker" / "Dockerfile")


def test_the_gpu_override_gives_one_card_and_the_hosts_namespaces_to_two_services(podman):
    merged = podman.host("docker-compose", *GPU_DEMO, "config", "--format=json", cwd=ROOT)
    services = json.loads(merged)["services"]
    for name in ("emad", "trainer"):
        service = services[name]
        [card] = service["deploy"]["resources"]["reservations"]["devices"]
        assert (card["device_ids"], card["capabilities"]) == (["0"], ["gpu"])
        assert (service["build"]["target"], service["pid"], service["ipc"]) == (
            "cuda",
            *["host"] * 2,
        )
        assert service["command"][-2:] == ["--device", "cuda"]
    assert services["evaluator"]["build"]["target"] == "cpu"


@pytest.mark.parametrize("release", ["1.29", "1.37"])
def test_the_job_fits_the_schema_of_kubernetes(podman, release):
    output = podman.host("kubernetes-validate", "--strict", "-k", release, KUBERNETES)
    assert output.count(" passed for ") == 2


def test_the_image_has_no_compiler_and_does_not_run_as_root(podman, image):
    commands = "id -u; command -v c++ gcc cmake nvcc || echo none"
    assert podman.run(image, "sh", "-c", commands, input="") == "1000\nnone\n"


def test_the_cuda_image_has_the_kernels_and_says_that_there_is_no_driver(podman, stage):
    image = stage("cuda")
    assert "libcuda" in podman.run(image, status=1, input="")
    emad = "/opt/venv/lib/python3.11/site-packages/ema_sidecar/bin/libemad.so"
    code = f"print(bytes.fromhex('{FATBIN_MAGIC}') in open('{emad}', 'rb').read())"
    assert podman.run(image, "python", "-c", code, input="") == "True\n"


@pytest.fixture
def compose(podman, image, tmp_path):
    """Gives a function that runs Compose on a project with these services."""
    socket = "/run/ema-sidecar-packaging/api.sock"
    variables = os.environ | {"DOCKER_HOST": f"unix://{socket}"}
    service = subprocess.Popen(["podman", "system", "service", "--time=0", f"unix://{socket}"])
    done = threading.Event()

    def check_health():
        """Podman leaves the timing of health checks to systemd."""
        while not done.wait(1):
            for container in podman("ps", "--quiet", "--filter=name=emad").split():
                subprocess.run(["podman", "healthcheck", "run", container], capture_output=True)

    def project(flags, services):
        # Podman's default limits are higher than some machines allow.
        limits = {name: {"ulimits": {"nofile": 4096, "nproc": 4096}} for name in services}
        (tmp_path / "limits.json").write_text(json.dumps({"services": limits}))
        command = "docker-compose", *flags, f"--file={tmp_path}/limits.json"
        run = functools.partial(podman.host, *command, env=variables, cwd=ROOT)
        projects.callback(run, "down", "--volumes", "--timeout=0")
        return run

    timer = threading.Thread(target=check_health)
    timer.start()
    try:
        ping = ["podman", f"--url=unix://{socket}", "version"]
        podman.wait_until(lambda: subprocess.run(ping, capture_output=True).returncode == 0)
        with contextlib.ExitStack() as projects:
            yield project
    finally:
        done.set()
        timer.join()
        service.terminate()
        service.wait()


def test_compose_runs_the_demo_and_keeps_its_average_across_a_crash_and_a_stop(
    podman, image, compose
):
    names = {name: f"ema-sidecar-demo-{name}" for name in ("emad", "trainer", "evaluator")}
    podman("tag", image, *names.values())
    emad, trainer, evaluator = (f"{name}-1" for name in names.values())

    demo = compose(DEMO, names)

    def stats():
        command = ["podman", "exec", emad, "emactl", "--json", "stats"]
        result = subprocess.run(command, capture_output=True)
        return result.returncode == 0 and json.loads(result.stdout)[0]

    runs = set()
    for _ in range(2):  # The second finds the run of the first in the state volume.
        demo("up", "--detach", *AS_BUILT)
        assert podman("wait", trainer, evaluator).split() == ["0", "0"], demo("logs")
        print(podman("logs", "--tail=1", trainer), podman("logs", "--tail=1", evaluator))
        assert "applied 1000 steps (shm, lend)" in podman("logs", trainer)
        scores = podman("logs", evaluator).splitlines()
        assert len(scores) > 5
        assert "1000," in scores[-1]
        run = stats()["run_id"]
        runs.add(run)

        settings = podman.inspect(emad)
        assert settings["Config"]["StopTimeout"] == 300
        assert settings["HostConfig"]["ShmSize"] <= 64 << 20
        podman.wait_until(lambda: stats()["durable_step"] == 1000)
        _, _, daemon, *_ = podman("top", emad, "hpid").split()  # After a heading, and the init.
        os.kill(int(daemon), signal.SIGKILL)
        podman.wait_until(lambda: podman.inspect(emad)["RestartCount"] == 1)
        restored = podman.wait_until(stats)
        assert (restored["run_id"], restored["step"]) == (run, 1000)

        demo("stop")
        assert podman.inspect(emad)["State"]["ExitCode"] == 0
        demo("down")
    assert len(runs) == 2


# 128 MiB of weights, which is twice /dev/shm.
LARGE = README.replace("256", "5792").replace("(100)", "(10)") + (
    "print(es.Client().stats('net').transport, es.Client().stats('net').capture)"
)


@pytest.mark.parametrize(
    ("user", "with_group", "gets_in"),
    [("1000", False, True), ("0", False, True), ("2000", False, False), ("2000", True, True)],
)
def test_the_lines_for_ones_own_compose_file(compose, tmp_path, user, with_group, gets_in):
    trainer = {"image": "ema-sidecar:cpu", "user": f"{user}:{user}", "network_mode": "none"}
    trainer["command"] = ["python", "-c", LARGE]
    texts = [
        yaml.dump({"services": {"trainer": trainer, "emad": {"network_mode": "none"}}}),
        pages.code("docs/guides/containers.md", "stop_grace_period"),
        *[pages.code("docs/guides/containers.md", "group_add")] * with_group,
    ]
    flags = ["--project-name=own"]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.yaml").write_text(text)
        flags.append(f"--file={tmp_path}/{number}.yaml")
    own = compose(flags, ["emad", "trainer"])
    output = own("up", *AS_BUILT, "--exit-code-from=trainer", status=int(not gets_in))
    print(output[-1500:])
    assert ("shm lend" if gets_in else "ermission denied") in output


def test_the_jobs_containers_run_with_its_commands_users_mounts_and_probe(
    podman, image, tmp_path, request
):
    _, job = yaml.safe_load_all(KUBERNETES.read_text())
    pod = job["spec"]["template"]["spec"]
    [sidecar], [trainer], who = pod["initContainers"], pod["containers"], pod["securityContext"]
    for volume in pod["volumes"]:  # As the kubelet makes them.
        folder = tmp_path / volume["name"]
        folder.mkdir()
        shutil.chown(folder, 0, who["fsGroup"])
        folder.chmod(0o2777 if "emptyDir" in volume else 0o2775)

    def words_of(container):
        security = container["securityContext"]
        return (
            f"--user={who['runAsUser']}:{who['runAsGroup']}",
            f"--cap-drop={','.join(security['capabilities']['drop'])}",
            f"--read-only={security.get('readOnlyRootFilesystem', False)}",
            "--read-only-tmpfs=false",
            f"--memory={container['resources']['limits']['memory'].removesuffix('i')}",
            *(f"--env={one['name']}={one['value']}" for one in container.get("env", ())),
            *(
                f"-v={tmp_path / one['name']}:{one['mountPath']}"
                for one in container["volumeMounts"]
            ),
            container["image"],
            *container["command"],
        )

    def start():
        name = podman("run", "--detach", "--network=none", *words_of(sidecar)).split()[-1]
        request.addfinalizer(lambda: podman("rm", "--force", "--time=0", name))
        probe = ["podman", "exec", name, *sidecar["startupProbe"]["exec"]["command"]]
        podman.wait_until(lambda: subprocess.run(probe, capture_output=True).returncode == 0, 60)
        return name

    def stop(name):
        podman("stop", f"--time={pod['terminationGracePeriodSeconds']}", name)
        assert podman.inspect(name)["State"]["ExitCode"] == 0, podman("logs", name)

    first = start()
    assert "applied 1000 steps (shm, lend)" in podman.run(*words_of(trainer), input="")
    stop(first)
    podman.host("chmod", "--recursive", "g+rw", tmp_path / "state")  # fsGroup, at the next mount.
    second = start()
    assert json.loads(podman("exec", second, "emactl", "--json", "stats"))[0]["step"] == 1000
    stop(second)
