import pytest

from edgeproof import formats
from edgeproof.formats import FORMATS
from edgeproof.formats.interface import Format


@pytest.mark.parametrize("name", FORMATS)
def test_only_awq_warns_of_groups_that_gpu_kernels_refuse(name):
    warned = [
        group
        for group in (None, 32, 64, 96, 128, 256)
        if FORMATS[name].warnings({"name": "mine", "group_size": group})
    ]
    assert warned == ([96, 256] if name.startswith("awq") else [])


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_has_every_function_of_the_protocol(name):
    wanted = {member for member in vars(Format) if not member.startswith("_")}
    assert wanted <= set(dir(formats.get(name)))
