"""An `authenticate` hook for the bearer tokens of an OpenID Connect provider."""

import re
from functools import cached_property
from hashlib import sha256
from typing import Any

import httpx2
import jwt

from serve_app.errors import Refused
from serve_app.hooks.types import Identity

_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_MAX_TOKEN_CHARACTERS = 16_384
_LEEWAY_S = 30
_TIMEOUT_S = 5


class Oidc:
    def __init__(
        self,
        issuer: str,
        audience: str | list[str],
        jwks_url: str | None = None,
        name_claim: str = "sub",
        groups_claim: str = "groups",
        groups: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        """With `groups`, a token needs one of them, and gets the limits of the first that it has."""
        self._issuer = issuer
        self._audience = audience
        self._jwks_url = jwks_url
        self._name_claim = name_claim
        self._groups_claim = groups_claim
        self._groups = groups

    @cached_property
    def _keys(self) -> jwt.PyJWKClient:
        """It is made at the first request, so that a replica starts while the provider is down."""
        discovery = f"{self._issuer.rstrip('/')}/.well-known/openid-configuration"
        url = self._jwks_url or httpx2.get(discovery, timeout=_TIMEOUT_S).raise_for_status().json()["jwks_uri"]
        return jwt.PyJWKClient(url, timeout=_TIMEOUT_S)

    def __call__(self, headers: dict[str, str]) -> Identity:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        token = (token if scheme.lower() == "bearer" else headers.get("x-api-key", "")).strip()
        if not 0 < len(token) <= _MAX_TOKEN_CHARACTERS:
            raise Refused("A token is required. Send it as `Authorization: Bearer TOKEN`.")
        claims = self._claims(token)
        name, own = str(claims[self._name_claim]), claims.get(self._groups_claim) or []
        if not re.fullmatch(r"[\w.@:+|/-]{1,190}", name):
            name = sha256(name.encode(errors="replace")).hexdigest()[:32]
        own = own.split() if isinstance(own, str) else own
        found = [limits or {} for group, limits in (self._groups or {}).items() if group in own]
        if self._groups is not None and not found:
            raise Refused("The token is in none of the groups that may use this server.")
        return Identity(f"oidc:{name}", found[0] if found else {})  # No API key's name has a colon.

    def _claims(self, token: str) -> dict[str, Any]:
        try:
            key = self._keys.get_signing_key(jwt.get_unverified_header(token).get("kid", ""))
            return jwt.decode(
                token,
                key,
                _ALGORITHMS,
                {"require": ["exp", self._name_claim]},
                audience=self._audience,
                issuer=self._issuer,
                leeway=_LEEWAY_S,
            )
        except jwt.PyJWKClientConnectionError:
            raise
        except (jwt.InvalidTokenError, jwt.PyJWKClientError) as error:
            raise Refused(f"The token is not valid: {str(error)[:200]}") from None
