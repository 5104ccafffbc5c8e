import pytest

from tests.releases.rig import ROOT, Release


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    with Release(ROOT, tmp_path_factory.mktemp("processes")) as release:
        yield release


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a module as pip would, with one entry point. Returns the folder that holds both."""

    def as_package(source, module, group, entry):
        folder = tmp_path / "site-packages"
        (about := folder / f"{module}-1.0.dist-info").mkdir(parents=True)
        (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (about / "entry_points.txt").write_text(f"[{group}]\n{entry}\n")
        (folder / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        return folder

    return as_package
