"""Solving and approximating to a tolerance.

| Module | Job |
|---|---|
| ``api`` | Checks the arguments |
| ``loop`` | Solves, estimates and refines in turn |
| ``trials`` | Each solve, with its estimate |
| ``check`` | The finer solve that measures the result's error |
| ``result`` | What it returns or raises |
| ``degrees`` | The degrees that it starts at and may change to |
| ``norms`` | The sub-fields' norms, and the distance between two solutions |
| ``indicators`` | Each cell's error, from the decay of its orthogonal expansion |
| ``kinks`` | Layers for the check, at facets where data may jump |
| ``targets`` | The vertices, edges and facets to grade towards |
| ``strategy`` | What each bisection and each layer would gain, and what it would cost |
| ``steps`` | Chooses among them |
| ``plan`` | A mesh as plain arrays: bisected cells, and the layers at their entities |
| ``meshes`` | From a plan to a DOLFINx mesh with its tags |
| ``field`` | The field that ``approximate`` is given |
| ``fitting`` | Its solve |
| ``thin`` | The same within thin faces and cells |
| ``truth`` | The distance of its result from that field |
| ``simplex`` | Tables of the reference cell |
"""
