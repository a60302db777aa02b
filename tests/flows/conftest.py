import pytest

from edgeproof.config.pipeline import Pipeline
from edgeproof.service.embedded import run_here
from edgeproof.stages.matrix import Matrix
from tests.servers import s3_server


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """One workspace for the tests of a file, so that they share its servers and conversions."""
    return tmp_path_factory.mktemp("a workspace")


@pytest.fixture(scope="module")
def run(home):
    def run(name, progress=None, force=False, **settings):
        pipeline = Pipeline(**{"name": name, "recipes": "xnnpack-fp32", "context": 128} | settings)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EDGEPROOF_HOME", str(home))
            return run_here(Matrix(pipeline, progress, force))

    return run


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint
