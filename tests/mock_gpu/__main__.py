"""Run Python on the mock driver.

    python -m tests.mock_gpu                              # its tests
    python -m tests.mock_gpu -m benchmarks.gpu.calls      # any arguments of Python's

It takes a C++ compiler, and cuda.h from the extra 'test' or the toolkit. Unless pycuda is
installed, the first run has micromamba put conda-forge's build into build/pycuda.
"""

import contextlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from targets.cuda.driver import PARAMETERS

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
VERSION = "{}.{}".format(*sys.version_info)


def main():
    packages = pycuda_folder()
    with tempfile.TemporaryDirectory() as folder:
        build_driver(Path(folder), packages)
        # conda-forge's build needs its own, and NumPy would load the system's first.
        for library in packages.parents[1].glob("libstdc++.so.6"):
            Path(folder, library.name).symlink_to(library)
        settings = {
            "MOCK_GPU": folder,
            "MOCK_GPU_PYCUDA": str(packages),
            "LD_LIBRARY_PATH": in_front("LD_LIBRARY_PATH", folder),
            "PYTHONPATH": in_front("PYTHONPATH", HERE / "startup", ROOT),
            "TUNE_CACHE": "off",
        }
        arguments = sys.argv[1:] or ["-m", "pytest", HERE]
        return subprocess.run([sys.executable, *arguments], env=os.environ | settings).returncode


def in_front(variable, *paths):
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def pycuda_folder():
    if found := importlib.util.find_spec("pycuda"):
        return Path(found.origin).parents[1]
    prefix = ROOT / "build/pycuda" / VERSION
    packages = prefix / f"lib/python{VERSION}/site-packages"
    if not (packages / "pycuda").exists():
        if not shutil.which("micromamba"):
            sys.exit("This needs pycuda, or micromamba to get it.")
        create = "micromamba create --quiet --yes --channel conda-forge --prefix"
        subprocess.run([*create.split(), prefix, f"python={VERSION}", "pycuda"], check=True)
    return packages


def cuda_header():
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        files = importlib.metadata.files("nvidia-cuda-runtime")
        return next(Path(x.locate()) for x in files if x.name == "cuda.h")
    header = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include/cuda.h")
    return header if header.exists() else sys.exit("This needs cuda.h, which the extra 'test' has.")


def build_driver(folder, packages):
    """pycuda loads only if every function that it names is there, so the rest are made to fail."""
    [extension] = packages.glob("pycuda/_driver*.so")
    names = {x.decode() for x in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", extension.read_bytes())}
    lacking = 'extern "C" __attribute__((weak)) int {0}() {{ return mock_lacks("{0}"); }}\n'
    others = "".join(map(lacking.format, sorted(names - PARAMETERS.keys())))
    (folder / "others.cpp").write_text('extern "C" int mock_lacks(const char*);\n' + others)
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *["-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"],
        f"-I{cuda_header().parent}",
        f'-DMOCK_PYTHON="{sys.executable}"',
        *[HERE / "libcuda.cpp", folder / "others.cpp", "-o", folder / "libcuda.so.1"],
    ]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    sys.exit(main())
