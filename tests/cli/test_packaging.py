"""pyproject.toml lists by hand what a wheel holds, so these hold it to the tree."""

import tomllib

from support.command import ROOT, package_files

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]


def test_every_folder_of_python_files_is_a_listed_package():
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in package_files() if path.suffix == ".py"}
    assert sorted(found) == sorted(SETTINGS["packages"])


def test_every_other_file_is_package_data():
    patterns = ((ROOT / name.replace(".", "/"), each) for name, own in SETTINGS["package-data"].items() for each in own)
    listed = {path for folder, pattern in patterns for path in folder.glob(pattern)}
    assert listed == {path for path in package_files() if path.suffix != ".py"}


def test_each_link_in_the_package_is_mapped_to_its_folder():
    links = {
        f"garrison_dsl.{path.name}": path.resolve() for path in (ROOT / "garrison_dsl").iterdir() if path.is_symlink()
    }
    assert links.keys() == {"garrison_dsl.passes", "garrison_dsl.templates"}
    assert links == {name: (ROOT / SETTINGS["package-dir"][name]).resolve() for name in links}
