"""Holds a replica's requests outside its engine while their histories do not fit the KV cache."""

from deployments.contracts.capacity import Demand


class Gate:
    def demand(self) -> Demand:
        return Demand()

    def has_residents(self) -> bool:
        return False

    def stop_holding(self) -> None:
        pass
