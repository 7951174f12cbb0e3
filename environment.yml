# Everything that the demos, tests and checks need. `make env` installs it into ./.env.
name: dolfinx-nn
channels:
  - conda-forge
dependencies:
  - python=3.12
  # Converting
  - fenics-dolfinx=0.11
  - mpich>=4
  - mpi4py>=4
  - petsc4py>=3.24
  - psutil>=5.9
  # Evaluating
  - pytorch-cpu>=2.13,<3
  - lazy-loader>=0.4
  - numba>=0.61
  - numpy>=2,<2.5  # numba-cuda 0.30 does not start with 2.5
  - scipy>=1.13
  - safetensors>=0.4
  - tqdm>=4.60
  # FFCx compiles C, and torch.compile C++
  - cxx-compiler
  # Meshes, files and pictures
  - python-gmsh>=4.13
  - scifem>=0.21
  - io4dolfinx>=1.4
  - matplotlib-base>=3.9
  # Checks
  - pytest>=8
  - pytest-timeout>=2.3
  - pytest-xdist>=3
  - hypothesis>=6
  - ruff=0.16
  - mypy=1.20
  - sphinx>=8
  - myst-parser>=4
  - furo
  - pip
  - setuptools>=77
  - pip:
      # conda-forge's onnxruntime would hold PyTorch back at 2.10.
      - onnx>=1.17
      - onnxruntime>=1.20
      - numba-cuda[cu13]>=0.30,<0.31
      - import-linter>=2.5,<3
