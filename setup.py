"""The optional C extension. All else about the package is in pyproject.toml."""

import os
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("parsers/chrome/scanner")

scanner = Extension(
    "tracegraph.parsers.chrome._scanner",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # Calls between the files are then direct, and their names cannot meet another library's.
    extra_compile_args=[] if os.name == "nt" else ["-O3", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,  # without a compiler the install goes on, and reading falls back to orjson
)
is_declined = os.environ.get("TRACEGRAPH_NO_NATIVE", "0") not in ("", "0")
# A free-threaded Python has no stable ABI.
is_wanted = not (is_declined or sysconfig.get_config_var("Py_GIL_DISABLED"))

setup(
    ext_modules=[scanner] if is_wanted else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if is_wanted else {},
    include_package_data=False,  # or the C sources would be installed too
)
