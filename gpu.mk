# On a machine with a GPU. It installs nothing: make gpu-check [PYTHON=python] [PHOTOS=folder/of/jpegs]
.PHONY: gpu-check

# Without PYTHON, the project's virtual environment if there is one, and otherwise the active one.
gpu_python = $(if $(filter-out $(VENV)/bin/python,$(PYTHON))$(wildcard $(PYTHON)),$(PYTHON),$(SYSTEM_PYTHON))

gpu-check:
	$(gpu_python) -m benchmarks.gpu $(if $(PHOTOS),--photos "$(PHOTOS)") $(ARGS)
