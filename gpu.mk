.PHONY: gpu-check gpu-kit

# Without PYTHON, the project's virtual environment if there is one, and otherwise the active one.
gpu_python = $(if $(filter-out $(VENV)/bin/python,$(PYTHON))$(wildcard $(PYTHON)),$(PYTHON),$(SYSTEM_PYTHON))

# On a machine with a GPU. It installs nothing: make gpu-check [PYTHON=python] [PHOTOS=folder/of/jpegs]
gpu-check:
	$(gpu_python) -m benchmarks.gpu $(if $(PHOTOS),--photos "$(PHOTOS)") $(ARGS)

# For a machine with a GPU and no network: make gpu-kit [PHOTOS=folder/of/jpegs]. There: python -m benchmarks.kit check
gpu-kit: $(call installed,product)
	$(PYTHON) -m benchmarks.kit make $(if $(PHOTOS),--photos "$(PHOTOS)")
