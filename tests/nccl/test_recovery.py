import pytest
from nccl import devices


@pytest.mark.parametrize("name", devices.RESCUES)
def test_a_rescue_goes_by_the_device_and_not_by_the_host(job, name):
    devices.check_rescue(job, name)


def test_the_standby_leaves_cuda_alone(job):
    job.env["CUDASIM_TRACE"] = str(job.folder / "trace")
    devices.check_standby(job)
