import pytest
from mpi4py import MPI


@pytest.fixture
def shared_path(request):
    """One temporary folder for all ranks."""
    comm = MPI.COMM_WORLD
    yield comm.bcast(request.getfixturevalue("tmp_path") if comm.rank == 0 else None)
    comm.barrier()
