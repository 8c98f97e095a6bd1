# make clients [CLIENT_PROGRAMS="a.py b.py"] [CLIENT_REQUIREMENTS=their-requirements.txt]
CLIENTS_VENV ?= .venv-clients
CLIENT_PROGRAMS ?=
CLIENT_REQUIREMENTS ?=

$(CLIENTS_VENV)/bin/python:
	$(PYTHON) -m venv $(CLIENTS_VENV)

.PHONY: clients
clients: $(CLIENTS_VENV)/bin/python
	$< -m pip install -q "$(TORCH)"
	$< -m pip install -q -e . $(addprefix -r ,clients/requirements.txt $(CLIENT_REQUIREMENTS))
	$< clients/compare.py $(CLIENT_PROGRAMS)
