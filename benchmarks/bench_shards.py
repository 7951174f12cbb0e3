"""Shards on 1 to 4 ranks: times, memory and traffic. It starts ``mpiexec`` itself."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
from timing import table

POINTS = 10**6


def slowest(comm, work, repeats=3):
    """The median over some runs of the slowest rank's time."""
    from mpi4py import MPI

    times = []
    for _ in range(repeats + 1):
        comm.barrier()
        start = MPI.Wtime()
        work()
        times.append(comm.allreduce(MPI.Wtime() - start, MPI.MAX))
    return float(np.median(times[1:]))


def peers(u, x, expected):
    """Seconds per point for the better of two ways to evaluate at scattered points."""
    import scifem
    from dolfinx import geometry

    msh, comm = u.function_space.mesh, u.function_space.mesh.comm
    padded, everyones = np.pad(x, ((0, 0), (0, 1))), np.concatenate(comm.allgather(x))

    def ownership():
        found = geometry.determine_point_ownership(msh, padded, 1e-12)
        return u.eval(found.dest_points, found.dest_cells)

    values = scifem.evaluate_function(u, everyones)[:, 0]
    assert np.median(np.abs(values - np.concatenate(comm.allgather(expected)))) < 1e-10
    ways = ownership, lambda: scifem.evaluate_function(u, everyones)
    return min(slowest(comm, way, 1) for way in ways) / len(everyones)


def traffic(comm, work):
    """The most messages and bytes that a rank sends to others in a call."""
    from mpi4py import MPI

    from dolfinx_nn._mpi.collectives import Route

    counts, send = np.zeros(2, int), Route.send

    def counted(route, array):
        rows = np.delete(route.sent, comm.rank)
        counts[:] += np.count_nonzero(rows), rows.sum() * array[:1].nbytes
        return send(route, array)

    Route.send = counted
    work()
    Route.send = send
    comm.Allreduce(MPI.IN_PLACE, counts, MPI.MAX)
    return counts.tolist()


def measure():
    import torch
    from dolfinx import fem, mesh
    from mpi4py import MPI

    import dolfinx_nn as dnn

    torch.set_num_threads(1)
    comm = MPI.COMM_WORLD
    u = fem.Function(fem.functionspace(mesh.create_unit_square(comm, 1000, 1000), ("Lagrange", 2)))
    u.interpolate(lambda x: np.sin(9 * x[0]) * x[1])
    net = dnn.to_torch(u, gather=False)
    tracemalloc.start()
    dnn.to_torch(u, gather=False)
    results = {"memory": comm.allreduce(tracemalloc.get_traced_memory()[1], MPI.MAX) / 1e6}
    tracemalloc.stop()
    own = net.sample(POINTS // comm.size)[0]
    scattered = np.random.default_rng(comm.rank).random(own.shape)
    results["traffic"] = [traffic(comm, lambda x=x: net(x)) for x in (own, scattered)]
    if comm.size <= 2:
        calls = lambda: dnn.to_torch(u, gather=False), lambda: net(own), lambda: net(scattered)
        results["times"] = [slowest(comm, call, n) for call, n in zip(calls, (5, 25, 25))]
        results["times"].append(POINTS * peers(u, scattered, net(scattered).numpy(force=True)))
    if comm.rank == 0:
        print(json.dumps(results))


def main():
    runs = {}
    for ranks in (1, 2, 4):
        command = ["mpiexec", "-n", str(ranks), sys.executable, "-m", "mpi4py", __file__, "measure"]
        runs[ranks] = json.loads(subprocess.check_output(command).splitlines()[-1])
    row = table(
        "Ranks", "`to_torch`, ms", "Own points, ms", "Scattered points, ms", "Best peer, ms"
    )
    for ranks in (1, 2):
        row(ranks, *(1e3 * t for t in runs[ranks]["times"]))
    row = table(
        "Ranks", "Peak MB in `to_torch`", "Own points: messages", "kB", "Scattered: messages", "kB"
    )
    for ranks, run in runs.items():
        row(
            ranks,
            run["memory"],
            *(e for count, size in run["traffic"] for e in (count, size / 1e3)),
        )


if __name__ == "__main__":
    measure() if sys.argv[1:] else main()
