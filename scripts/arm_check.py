"""Run the whole package as AArch64 code, under `qemu-user`.

    python scripts/arm_check.py                               # the selection below
    python scripts/arm_check.py --cpu max tests/targets -x    # any arguments of pytest

The first run puts conda-forge's AArch64 Python and PyPI's AArch64 wheels into build/arm. There,
bin/python is a shell script that starts QEMU and passes for the interpreter. So the tuner's workers
and the tests' other children are emulated too, with no handler registered in the kernel. It can be
run by hand, as can bin/tune, with QEMU_CPU set to one of the CPUs below.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PREFIX = ROOT / "build/arm"
VERSION = "{}.{}".format(*sys.version_info)
QEMU, GCC = "qemu-aarch64", "aarch64-linux-gnu-gcc"

# QEMU before 8.1 shows a program the real machine's /proc/cpuinfo, where LLVM looks for the CPU's
# name. So each CPU gets a file with its part number and features. "max" passes for a Neoverse V2.
_ARMV8 = "fp asimd aes pmull sha1 sha2 crc32"
_ARMV8_2 = f"{_ARMV8} atomics fphp asimdhp asimdrdm asimddp"
CPUS = {
    "cortex-a72": ("0xd08", _ARMV8),
    "neoverse-n1": ("0xd0c", _ARMV8_2),
    "max": ("0xd4f", f"{_ARMV8_2} sve sve2 i8mm bf16"),
}

MAIN_JOB = "tests/test_main_job.py"
RUNTIME = [f"tests/targets/test_{x}.py" for x in ("host", "kernel", "threads")]
SELECTION = {
    "cortex-a72": [MAIN_JOB, "-k", "parallel or bytes"],
    # QEMU 7.2 aborts if a program with threads forks, and its child starts a thread.
    "neoverse-n1": [MAIN_JOB, *RUNTIME, "-k", "not fork and not exit and not affinity"],
    "max": [MAIN_JOB, "tests/targets/test_rounding.py", "-k", "not search and not command"],
}

# Vectors of 128 bits, as a Neoverse V2 has, and a cheap way to sign return addresses.
PYTHON = """#!/bin/sh
export PATH={prefix}/compilers:"$PATH"
cpu=${{QEMU_CPU:-neoverse-n1}}
[ "$cpu" = max ] && options=,sve-default-vector-length=16,pauth-impdef=on || options=
exec {qemu} -cpu "$cpu$options" -L {prefix}/cpus/"$cpu" -0 {prefix}/bin/python \\
  {prefix}/bin/python{version} "$@"
"""
TUNE = """#!/bin/sh
exec {prefix}/bin/python -P -c 'import sys, tuner.cli; sys.argv[0] = "tune"; tuner.cli.main()' "$@"
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--cpu", choices=CPUS, help="the only CPU to emulate")
    options, tests = parser.parse_known_args()
    need(QEMU, "the package qemu-user")
    need(GCC, "the packages gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
    install()
    write_launchers()
    # Bytecode is the same on every architecture, and an emulator is slow to make it.
    run(sys.executable, "-m", "compileall", "-q", "te", "schedules", "targets", "tuner")
    failed = []
    for cpu in [options.cpu] if options.cpu else CPUS:
        print(f"Emulating {cpu}", flush=True)
        command = [PREFIX / "bin/python", "-m", "pytest", "-q", *(tests or SELECTION[cpu])]
        if subprocess.run(command, cwd=ROOT, env=os.environ | {"QEMU_CPU": cpu}).returncode:
            failed.append(cpu)
    if failed:
        sys.exit(f"Tests failed on {', '.join(failed)}")


def install() -> None:
    """The interpreter and the dependencies, unless these very ones are there."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages = [*project["dependencies"], "onnxruntime", "psutil", "pytest"]
    stamp, wanted = PREFIX / "installed", "\n".join([str(ROOT), VERSION, *packages])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    need("micromamba", "it from conda-forge")
    shutil.rmtree(PREFIX, ignore_errors=True)
    create = ["micromamba", "create", "--quiet", "--yes", "--no-pyc", "--prefix", PREFIX]
    source = ["--override-channels", "--channel", "conda-forge", "--platform", "linux-aarch64"]
    run(*create, *source, f"python={VERSION}")
    library = PREFIX / f"lib/python{VERSION}"
    run(sys.executable, "-m", "compileall", "-q", "-x", "/tests?/|site-packages", library)
    glibcs = ["2014", *(f"_2_{minor}" for minor in range(17, 29))]
    wheels = ["--only-binary=:all:", *(f"--platform=manylinux{x}_aarch64" for x in glibcs)]
    target = ["--upgrade", "--no-warn-conflicts", "--target", library / "site-packages"]
    run(sys.executable, "-m", "pip", "install", "--quiet", *wheels, *target, *packages)
    (library / "site-packages/tilewright.pth").write_text(f"{ROOT}\n")
    stamp.write_text(wanted)


def write_launchers() -> None:
    """The commands, and for each CPU the files that QEMU shows in place of this machine's."""
    for name, text in ("python", PYTHON), ("tune", TUNE):
        (script := PREFIX / "bin" / name).unlink(missing_ok=True)
        script.write_text(text.format(qemu=QEMU, prefix=shlex.quote(str(PREFIX)), version=VERSION))
        script.chmod(0o755)
    (compiler := PREFIX / "compilers/cc").parent.mkdir(exist_ok=True)
    compiler.unlink(missing_ok=True)
    compiler.symlink_to(shutil.which(GCC))
    loader = subprocess.check_output([GCC, "-print-file-name=ld-linux-aarch64.so.1"], text=True)
    for cpu, (part, features) in CPUS.items():
        shutil.rmtree(root := PREFIX / "cpus" / cpu, ignore_errors=True)
        (root / "proc").mkdir(parents=True)
        (root / "lib").symlink_to(Path(loader.strip()).parent.resolve())
        fields = {"processor": 0, "Features": features, "CPU implementer": "0x41", "CPU part": part}
        (root / "proc/cpuinfo").write_text("".join(f"{x}\t: {y}\n" for x, y in fields.items()))


def need(program: str, source: str) -> None:
    if not shutil.which(program):
        sys.exit(f"The check needs {program}. Install {source}.")


def run(*command: str | Path) -> None:
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(f"{shlex.join(map(str, command))} exited with status {status}")


if __name__ == "__main__":
    main()
