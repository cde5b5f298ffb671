"""Builds the C kernels. Everything else is in pyproject.toml."""

import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("src/thinwire/kernels/csrc")
# A fused multiply-add rounds once, not twice, so replicas on different CPUs would drift. A square root that
# may set errno cannot be a vector.
ARITHMETIC = ["-ffp-contract=off", "-fno-fast-math", "-fno-math-errno"]


class BuildWithZig(build_ext):
    """For Windows, where MSVC has no vector types and GCC misaligns them on the stack.

    The package ziglang, which pip installs for the build, is Clang with the headers that it needs.
    """

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        built = Path(self.build_temp, target.name)  # the linker leaves other files beside it
        for path in (built, target):
            path.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-shared"]
        command += [f"-D{name}={value}" for name, value in extension.define_macros]
        command += [f"-I{folder}" for folder in self.include_dirs]
        command += [f"-L{folder}" for folder in self.library_dirs if Path(folder).is_dir()]
        self.spawn(
            [*command, *extension.extra_compile_args, *extension.sources, "-lpython3", "-o", str(built)]
        )
        self.copy_file(str(built), str(target))


setup(
    ext_modules=[
        Extension(
            "thinwire.kernels._native",
            sources=sorted(path.as_posix() for path in CSRC.glob("*.c")),
            depends=sorted(path.as_posix() for path in CSRC.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            extra_compile_args=["-std=gnu11", "-O3", "-pthread", *ARITHMETIC],
            extra_link_args=["-pthread"],
            libraries=["dl", "m"],
            # Without a compiler the install still succeeds, and the reference kernels run.
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildWithZig} if sysconfig.get_platform() == "win-amd64" else {},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
