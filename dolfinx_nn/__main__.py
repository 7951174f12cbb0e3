"""``python -m dolfinx_nn`` is the ``dolfinx-nn`` command."""

from dolfinx_nn._cli.main import main

raise SystemExit(main())
