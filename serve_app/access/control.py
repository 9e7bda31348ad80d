"""Everything that decides about a key's requests, as one object."""

from deployments.runtime.kv_store import KeyValueStore
from serve_app.access.keys import Keys
from serve_app.access.policies import Policies
from serve_app.access.quotas import Quotas
from serve_app.access.rates import Rates


class Access:
    def __init__(self, keys: Keys, kv_store: KeyValueStore, application: str) -> None:
        self.policies = Policies(keys)
        self.quotas = Quotas(kv_store, application)
        self.rates = Rates(kv_store, application, self.policies)
