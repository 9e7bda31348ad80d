"""The marks that hide the responses of format 2 from releases that know only format 1.

Such a release may share the database during an upgrade, and would misread these rows. It finds a response in three
ways: by its owner, by an expiry that has passed, and by a lease that has lapsed. So format 2 writes the owner with a
prefix that no key's name can have, and both times with an offset of 35,000 years.
"""

OWNER_PREFIX = "="
TIME_OFFSET = 2**40
"""A double of this size still resolves a quarter of a millisecond."""

OFFSET_OF_RESPONSE = f"CASE WHEN substr(owner, 1, 1) = '{OWNER_PREFIX}' THEN {TIME_OFFSET} ELSE 0 END"
OFFSET_OF_RUN = f"CASE WHEN lease_until >= {TIME_OFFSET} THEN {TIME_OFFSET} ELSE 0 END"

VISIBLE = f"owner IN (?, ?) AND (expires_at IS NULL OR expires_at > NOW() + {OFFSET_OF_RESPONSE})"
"""The condition for the responses that an owner can see, in either format. Its parameters are `spellings(owner)`."""


def spellings(owner: str) -> tuple[str, str]:
    return owner, OWNER_PREFIX + owner
