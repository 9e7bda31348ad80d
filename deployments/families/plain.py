"""Any model that no other family claims."""

from deployments.families.base import Family

FAMILY = Family(
    name="plain",
)
