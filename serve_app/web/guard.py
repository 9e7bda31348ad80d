"""Decides which addresses a download may connect to, so that no client or model can reach private networks."""

from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

Network = IPv4Network | IPv6Network

_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NOT_THE_WEB = (IPv4Network("168.63.129.16/32"), IPv4Network("192.0.0.0/24"), IPv6Network("2001::/23"))
"""Azure's host services, and ranges that older Python versions consider public. The last range includes Teredo."""


def may_connect(host: str, allowed: Iterable[Network]) -> bool:
    address = ip_address(host.partition("%")[0])
    if isinstance(address, IPv6Address):
        translated = IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if any(address in network for network in allowed):
        return True
    is_routed = address in _GLOBAL_UNICAST if address.version == 6 else not address.is_multicast
    return is_routed and address.is_global and not any(address in network for network in _NOT_THE_WEB)


def is_in_domains(host: str, domains: Sequence[str]) -> bool:
    """Whether the host is in one of the domains or their subdomains. An empty list allows every host."""
    names = [domain.lower().split("://")[-1].partition("/")[0].strip(". *") for domain in domains]
    return not names or any(f".{host.lower().rstrip('.')}".endswith(f".{name}") for name in names)
