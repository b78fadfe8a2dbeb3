# The environment of `make setup`, for conda users. From the repository's root:
#   conda env create -f environment.yml && conda activate ditlab && jupyter lab notebooks
name: ditlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - -c constraints.txt
      - -e .[dev,jax,tenstorrent,watermark]
