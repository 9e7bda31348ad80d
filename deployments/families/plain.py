"""Any model that no other family claims. It is asked for calls in the Hermes form."""

from deployments.families import hermes
from deployments.families.base import Family

FAMILY = Family(name="plain", call_tokens=hermes.FAMILY.call_tokens, calls=hermes.FAMILY.calls)
