# make compare PHOTOS=folder/of/jpegs ARGS="train joined-npy --rounds 9"
.PHONY: compare

compare: $(call installed,compare)
	$(PYTHON) -m compileall -q gpudata gpudata_cli indexers  # as installing does, and as the peers have
	$(PYTHON) -m benchmarks.compare $(if $(PHOTOS),--photos "$(PHOTOS)") $(ARGS)

$(VENV)/.compare: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable '.[hdf5,zarr]' matplotlib py-spy
	@touch $@
