# On a machine with a GPU. It installs nothing: make gpu-check PYTHON=python [PHOTOS=folder/of/jpegs]
.PHONY: gpu-check

gpu-check:
	$(PYTHON) -m benchmarks.gpu $(if $(PHOTOS),--photos "$(PHOTOS)") $(ARGS)
