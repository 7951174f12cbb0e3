"""Settings for the whole suite.

Because this file exists, pytest puts its folder on the import path, so that the tests here and
in ``parallel/`` can say ``from support import meshes, oracle``.
"""

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
