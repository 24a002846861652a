"""A C program that calls an export, as its user would write one."""

import shutil
import subprocess
from pathlib import Path

import numpy as np

MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "{header}"

static void *taken(size_t bytes) {{
  void *memory = aligned_alloc(16, bytes + 16 - bytes % 16);
  if (fread(memory, 1, bytes, stdin) != bytes) exit(9);
  return memory;
}}

int main(void) {{
  const size_t bytes[] = {{{lengths}}};
  void *x[{count}];
  for (int n = 0; n < {count}; n++) x[n] = taken(bytes[n]);
  for (int again = 0; again < 2; again++) {{
    const int status = {call};
    if (status) return fprintf(stderr, "%d: %s", status, {name}_error(status)), 0;
  }}
  for (int n = 0; n < {count}; n++) fwrite(x[n], 1, bytes[n], stdout);
}}
"""


class Refused(Exception):
    pass


def run(command, **options):
    done = subprocess.run(command, capture_output=True, timeout=120, **options)
    assert not done.returncode, done.stderr.decode()
    return done


def call(written, name, *arrays, sizes=(), cc="cc", emulator=(), order=None):
    """The arrays afterwards. The program has an empty environment, and every warning on."""
    library, header = (Path(path).absolute() for path in written)
    arguments = [*(f"x[{n}]" for n in order or range(len(arrays))), *map(str, sizes)]
    source = MAIN.format(
        header=header.name,
        lengths=", ".join(str(x.nbytes) for x in arrays),
        count=len(arrays),
        name=name,
        call=f"{name}({', '.join(arguments)})",
    )
    (folder := library.parent).joinpath("main.c").write_text(source, encoding="utf-8")
    strict = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run([cc, *strict, "main.c", library, "-Wl,-rpath,$ORIGIN", "-o", "main"], cwd=folder)
    given = b"".join(x.tobytes() for x in arrays)
    done = run([*emulator, folder / "main"], input=given, env={})
    if done.stderr and not done.stdout:
        raise Refused(done.stderr.decode())
    starts = np.cumsum([0, *(x.nbytes for x in arrays)])
    return [
        np.frombuffer(done.stdout, x.dtype, x.size, start).reshape(x.shape)
        for x, start in zip(arrays, starts, strict=False)
    ]


def on_aarch64():
    """The options of `call`."""
    cc = "aarch64-linux-gnu-gcc"
    loader = Path(run([cc, "-print-file-name=ld-linux-aarch64.so.1"]).stdout.decode().strip())
    return {"cc": cc, "emulator": [shutil.which("qemu-aarch64"), "-L", loader.parents[1]]}
