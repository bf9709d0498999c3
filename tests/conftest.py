import pytest


@pytest.fixture(autouse=True)
def warnings_of_nvcc_are_errors(request, monkeypatch):
    """Generated CUDA must compile with no warning. GPU tests are left out: a GPU's machine may have any nvcc."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("NVCC_APPEND_FLAGS", "-Werror=all-warnings")
