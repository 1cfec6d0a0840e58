"""The wheel, the sdist and the repository, each installed outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests import command, tiny

pytestmark = pytest.mark.slow


def call(*line, cwd):
    done = subprocess.run(line, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A repository of the checkout's files, with the sdist and the wheel made from it."""
    root = tmp_path_factory.mktemp("built") / "repository"
    ignored = shutil.ignore_patterns(".*", "out", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(command.ROOT, root, symlinks=True, ignore=ignored)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for line in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        call("git", *line, cwd=root)
    call(sys.executable, "-m", "build", "--no-isolation", cwd=root)
    return root


@pytest.mark.parametrize(
    "form", ["*.whl", *(pytest.param(f, marks=pytest.mark.matrix) for f in ("*.tar.gz", "git"))]
)
def test_an_installed_package_smooths_a_model(form, built, checkpoint, tmp_path):
    package = f"git+file://{built}" if form == "git" else next(built.glob(f"dist/{form}"))
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    # It borrows the dependencies. Their folder's own .pth files, the checkout's too, are not run.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "env/bin/python"
    call(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        package,
        cwd=tmp_path,
    )

    arguments = [
        f"model={checkpoint('mixtral')}",
        "output_dir=out",
        "engine=transformers",
        "export=true",
    ]
    command.succeed(
        *arguments, "data.samples=4", command=[tmp_path / "env/bin/ray-smooth"], cwd=tmp_path
    )

    home = Path(
        call(python, "-c", "import ray_smooth; print(ray_smooth.__path__[0])", cwd=tmp_path).strip()
    )
    assert home == packages / "ray_smooth"
    for name in (
        "conf/experiment/hy3.yaml",
        "patches/install.sh",
        "patches/experts.py",
    ):
        assert (home / name).read_bytes() == (command.ROOT / "ray_smooth" / name).read_bytes()
    assert {"quantized", "report.html", "evaluation.json"} <= {
        p.name for p in (tmp_path / "out").iterdir()
    }
    tiny.assert_same_logits(
        tiny.load(tmp_path / "out/model"), tiny.logits(tiny.load(checkpoint("mixtral")))
    )
