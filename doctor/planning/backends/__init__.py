"""One module for each name in `facts.Backend`. Its `RULES` follow backend_rules.py."""

from importlib import import_module

from ...facts import BACKENDS, Backend, Machine
from ...findings import Finding, GpuPolicy
from .backend_rules import BackendRules


def rules_of(backend: Backend) -> BackendRules:
    """The planning rules of one backend."""
    rules: BackendRules = import_module(f"{__package__}.{backend}").RULES
    return rules


def fallback_backend() -> Backend:
    """The backend to use where the one of a GPU's vendor is out of reach."""
    return next(backend for backend in reversed(BACKENDS) if rules_of(backend).serves_any_vendor)


def is_vendors_own(backend: Backend) -> bool:
    """Whether the backend serves one vendor's GPUs, as CUDA does."""
    return backend != "cpu" and not rules_of(backend).serves_any_vendor


def device_problem(backend: Backend, machine: Machine, policy: GpuPolicy) -> Finding | None:
    """Why this backend has no device to run on here, if it has none."""
    return rules_of(backend).device_problem(machine, policy)
