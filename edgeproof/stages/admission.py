from edgeproof.process.admission import Capacity, admitted, machine_memory  # noqa: F401
