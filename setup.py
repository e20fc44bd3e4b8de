"""Says which directories ship. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

DATA_DIRECTORIES = {"klts.gin": "gin", "klts.configs": "configs"}


class BuildPy(build_py):
    """Gin finds files only in regular packages, but an __init__.py in gin/ would shadow gin-config."""

    def run(self) -> None:
        super().run()
        for package in () if self.editable_mode else DATA_DIRECTORIES:
            Path(self.build_lib, *package.split("."), "__init__.py").touch()


setup(
    packages=[*find_packages(include=["klts", "klts.*"]), *DATA_DIRECTORIES],
    package_dir={"klts": "klts", **DATA_DIRECTORIES},
    package_data={"": ["*.gin", "*.jinja", "py.typed"]},
    cmdclass={"build_py": BuildPy},
)
