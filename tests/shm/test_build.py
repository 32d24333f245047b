"""The build hook, with and without a compiler."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def build(source, target, out, **env):
    """Call the build backend as pip does."""
    code = f"import hatchling.build as b; print(b.build_{target}({str(out)!r}))"
    options = {"cwd": source, "env": os.environ | env, "text": True, "timeout": 120}
    return out / subprocess.check_output([sys.executable, "-c", code], **options).split()[-1]


def contents(wheel):
    """The plugin's generated files, and the wheel's own metadata."""
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/WHEEL"))).decode()
    return [name for name in names if name.endswith((".so", "not_built.txt"))], metadata


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An unpacked sdist."""
    folder = tmp_path_factory.mktemp("sdist")
    with tarfile.open(build(ROOT, "sdist", folder)) as archive:
        assert not [name for name in archive.getnames() if name.endswith(".so")]
        archive.extractall(folder / "unpacked", filter="data")
    return next((folder / "unpacked").iterdir())


def test_with_a_compiler_the_wheel_is_abi3(source, tmp_path):
    wheel = build(source, "wheel", tmp_path, CFLAGS="-O0 -Wall -Wextra -Werror")
    platform = sysconfig.get_platform().replace("-", "_")
    assert wheel.name.endswith(f"-cp311-abi3-{platform}.whl")
    files, metadata = contents(wheel)
    assert sorted(files) == ["shardplug/_tensor/_native.abi3.so", "shardplug_shm/_native.abi3.so"]
    assert "Root-Is-Purelib: false" in metadata
    shutil.unpack_archive(wheel, tmp_path, "zip")
    code = "import _native, sys; assert _native.SUMS and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "shardplug_shm", check=True)


def test_without_a_compiler_the_wheel_is_pure_and_says_why(tmp_path):
    wheel = build(ROOT, "wheel", tmp_path, CC="no-such-cc")  # the checkout may hold an extension
    assert wheel.name.endswith("-py3-none-any.whl")
    files, metadata = contents(wheel)
    assert sorted(files) == ["shardplug/_tensor/not_built.txt", "shardplug_shm/not_built.txt"]
    assert "Root-Is-Purelib: true" in metadata
    shutil.unpack_archive(wheel, tmp_path, "zip")
    code = "import shardplug_shm; print(shardplug_shm.shardplug_status())"
    status = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "not built (cannot run the C compiler 'no-such-cc'" in status


def test_an_editable_build_replaces_what_the_last_one_left(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "checkout")
    package = copy / "plugins/shm/shardplug_shm"
    (package / "_native.abi3.so").write_text("stale")
    build(copy, "editable", tmp_path, CC="false")
    assert not (package / "_native.abi3.so").exists()
    assert (package / "not_built.txt").read_text().startswith("the C compiler 'false' failed")
    assert contents(build(copy, "editable", tmp_path, CFLAGS="-O0"))[0] == []
    assert (package / "_native.abi3.so").exists()
    assert not (package / "not_built.txt").exists()
