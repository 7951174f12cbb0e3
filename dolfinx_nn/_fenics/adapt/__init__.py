"""Solving and approximating to a tolerance.

| Module | Job |
|---|---|
| ``api`` | Checks the arguments |
| ``loop`` | Solves, estimates and refines in turn |
| ``trials`` | Each solve, with its estimate |
| ``check`` | Measures a result's error against a reference |
| ``reference`` | That finer solve |
| ``points`` | Its small cells at singular points within cells |
| ``jumps`` | The same where data jump within cells |
| ``kinks`` | Its layers at facets, beside which data may jump |
| ``walls`` | Finds the boundary layers that no cell shows |
| ``rounding`` | The error that thin cells cause in a solver |
| ``finish`` | The last solves, which mend a near miss and make the result smaller |
| ``result`` | What it returns or raises |
| ``degrees`` | The degrees that it starts at and may change to |
| ``norms`` | The sub-fields' norms, and the distance between two solutions |
| ``indicators`` | Each cell's error, from the decay of its orthogonal expansion |
| ``targets`` | The vertices, edges and facets to grade towards |
| ``strategy`` | What each bisection and each layer would gain, and what it would cost |
| ``steps`` | Chooses among them |
| ``base`` | The bisected cells, as plain arrays |
| ``plan`` | Those cells, with the layers at their entities |
| ``meshes`` | From a plan to a DOLFINx mesh with its tags |
| ``field`` | The field that ``approximate`` is given |
| ``fitting`` | Its solve |
| ``thin`` | The same within thin faces and cells |
| ``truth`` | The distance of its result from that field |
| ``simplex`` | Tables of the reference cell |
"""
